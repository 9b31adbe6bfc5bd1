"""Records why Core ML's partitioner leaves each node out. Its log names each reason only once."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from torch.fx import Node

from numgap.frontend.export.node_provenance import op_name
from numgap.targets.executorch.delegation.refusals import Why

_PARTITIONER = "executorch.backends.apple.coreml.partition.coreml_partitioner"
_OVERRIDE = "Overriding"


@contextlib.contextmanager
def coreml_reasons() -> Iterator[dict[Node, Why]]:
    reasons: dict[Node, Why] = {}
    # Whoever partitions for Core ML has imported it, and nobody else should have to.
    support: Any = getattr(sys.modules.get(_PARTITIONER), "_OperatorsSupportedForCoreMLBackend", 0)
    if not support:
        yield reasons
        return
    said: list[str] = []
    is_supported, log = support.is_node_supported, support.log_once

    def watched(self: Any, submodules: Any, node: Node) -> bool:
        said.clear()
        answer = is_supported(self, submodules, node)
        if said and not answer:
            reasons[node] = _why(node, said)
        return answer

    def noted(self: Any, message: str) -> None:
        said.append(message)
        log(self, message)

    with patch.multiple(support, is_node_supported=watched, log_once=noted):
        yield reasons


def _why(node: Node, said: list[str]) -> Why:
    op = op_name(node)
    # A specific objection comes first, and the general refusal after it.
    if objection := next((message for message in said if _OVERRIDE in message), None):
        text = objection.partition(_OVERRIDE)[0].replace(str(node.target), op).strip()
        text = text.removeprefix("torch.ops.")
        if not text.startswith(f"{op} is not supported"):
            return Why("dtype" if "float16" in text else "constraint", f"Core ML: {text}")
    elif "skip_ops_for_coreml_delegation" in said[-1]:
        return Why("configuration", f"The partitioner's `skip_ops_for_coreml_delegation` has {op}.")
    return Why("operator", f"Core ML has no support for {op}.")
