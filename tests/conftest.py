import contextlib
import gc
import os

import pytest
import shortcuts
import torch
from hypothesis import settings
from warm.python import warm_python

shortcuts.take()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_build_cache(tmp_path_factory):
    """Tests share builds with each other, and never touch the user's cache."""
    os.environ["NUMGAP_CACHE_DIR"] = str(tmp_path_factory.mktemp("builds"))


@contextlib.contextmanager
def shared(module, target, child):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "Child", lambda name: child)
        patch.setattr(target, "__exit__", lambda *arguments: None)
        yield
    child.stop()


@pytest.fixture(scope="session", autouse=True)
def shared_runtimes():
    """One child process for each runtime, whose imports take longer than most comparisons."""
    from warm.child import WarmChild

    from numgap.targets.child import Child
    from numgap.targets.executorch import target as executorch
    from numgap.targets.onnx import target as onnx

    with (
        shared(
            executorch, executorch.PortableTarget, WarmChild("numgap.targets.executorch.runner")
        ),
        shared(onnx, onnx.OnnxRuntimeTarget, Child("numgap.targets.onnx.runner")),
    ):
        yield


@pytest.fixture
def warm_reproducers(monkeypatch):
    """A reproducer's script is tried in a warm process, which has no numgap either."""
    from numgap.reproducer import reproduce

    monkeypatch.setattr(reproduce, "tied", lambda command: [warm_python(), *command[1:]])


@pytest.fixture(scope="module")
def browser():
    from browsing import chromium

    with chromium() as started:
        yield started


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    yield
    # Spares each later collection the millions of objects that the imports made.
    gc.freeze()


def pytest_collection_finish(session):
    # A run of a few quick tests is not worth these imports.
    if any(item.path.parent.name == "runtime" for item in session.items):
        shortcuts.keep_quantizer_patterns()
        shortcuts.keep_onnx_signatures()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()
