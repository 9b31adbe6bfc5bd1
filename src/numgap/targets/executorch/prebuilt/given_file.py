"""Opens the user's `.pte`, and finds the method and the weights that go with it."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from numgap.errors import InputError
from numgap.formats.executorch.pte import PteFile, read_ptd
from numgap.formats.executorch.pte_method import PteMethod
from numgap.formats.files import PTE, malformed, map_file, reading


class GivenFile:
    def __init__(self, path: Path, method: str | None) -> None:
        self.path, name = path, method or "forward"
        self._content = map_file(path, PTE, copy=True)
        with self.read():
            self.pte = PteFile(memoryview(self._content))
            self.pte.check_segments()
            names = [plan["name"] for plan in self.pte.program["execution_plan"]]
            if name not in names:
                raise InputError(
                    f"{path} has no method named {name}. Name one with --method: "
                    f"{', '.join(map(str, names))}."
                )
            self.method = PteMethod(self.pte, self.pte.method(name))
            self.backends = {delegate["id"] for delegate in self.method.delegates}
            self._own_keys = set(self.pte.named_data)
        self._weights: Path | None = None

    @contextlib.contextmanager
    def read(self) -> Iterator[None]:
        problem = "it refers to something that is not there"
        with reading(self.path, PTE, self._content[:64]), malformed(problem):
            yield

    def find_weights(self, keys: set[str]) -> None:
        """Find the weights that the program does not hold in a `.ptd` file beside it."""
        if keys <= self._own_keys:
            return
        own = self.path.with_suffix(".ptd")
        fitting: dict[Path, dict[str, memoryview]] = {}
        for path in [own] if own.is_file() else sorted(self.path.parent.glob("*.ptd")):
            with reading(path, "a .ptd file"):
                named = read_ptd(memoryview(map_file(path, "a .ptd file", copy=True)))
            fitting |= {path: named} if keys <= named.keys() | self._own_keys else {}
        if len(fitting) != 1:
            raise InputError(
                f"{self.path} keeps its weights in a .ptd file, and {len(fitting) or 'none'} of "
                f"those beside it fit. Put the right one at {own}."
            )
        [(self._weights, named)] = fitting.items()
        self.pte.named_data |= named

    def copy_to(self, program: Path) -> None:
        """Copy the program and its weights, with the chosen method as `forward`."""
        if self.method.name == "forward":
            program.write_bytes(self._content)
        else:
            alone = self.pte.program.edit(execution_plan=[self.method.table.edit(name="forward")])
            with program.open("wb") as file, self.read():
                self.pte.write(alone, file)
        if self._weights is not None:
            shutil.copyfile(self._weights, program.with_suffix(".ptd"))
