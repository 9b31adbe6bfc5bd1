"""Copies a function or class of the user's into a script, with what it needs from its file."""

from __future__ import annotations

import ast
import importlib.util
import inspect
import math
import symtable
import sys
import sysconfig
import textwrap
import tokenize
from collections.abc import Iterator
from typing import Any

from numgap.loading.model_spec import ModelSpec

_Definition = ast.FunctionDef | ast.ClassDef


class CannotExtract(Exception):
    """Says why, as the end of a sentence."""


class ExtractedSource:
    def __init__(self) -> None:
        self.imports: set[str] = set()
        self._statements: list[str] = []
        self._visited: set[tuple[str, int | str]] = set()
        self._homes: dict[str, str] = {}

    @property
    def names(self) -> list[str]:
        """What the copied statements define."""
        return list(self._homes)

    def add(self, code: Any, spec: ModelSpec) -> str:
        """Returns the name that `code` has in the script."""
        if not (inspect.isfunction(code) or inspect.isclass(code)) or code.__name__ == "<lambda>":
            raise CannotExtract("it is not a plain function or class. Write it with def")
        functions = [code, *(vars(code).values() if inspect.isclass(code) else ())]
        closed = {n for f in functions if inspect.isfunction(f) for n in f.__code__.co_freevars}
        if closed := closed - {"__class__"}:
            raise CannotExtract(
                f"it reads `{min(closed)}` from an enclosing function. Define both at the top of "
                "their file"
            )
        file = _UserFile(_path_of(code))
        definition = file.definition(code)
        parameters = definition.args.args if isinstance(definition, ast.FunctionDef) else []
        if parameters and parameters[0].arg not in _read_names(definition):
            raise CannotExtract("it ignores the program that it is given. Lower that one")
        private = {"build", *(type(module).__name__ for module in _modules(spec))}
        self._add_statement(file, definition, private)
        return code.__name__

    def _add_statement(self, file: _UserFile, statement: ast.stmt, private: set[str]) -> None:
        """Adds a statement after all that it reads, so that the script can run them in this
        order.
        """
        place, text = (file.path, statement.lineno), file.text(statement)
        if place in self._visited:
            return
        self._visited.add(place)
        for inner in ast.walk(statement):
            if isinstance(inner, ast.Import | ast.ImportFrom):
                _require_installed(inner)
        # A function reads a name when it is called, and any other statement where it stands.
        before = math.inf if isinstance(statement, _Definition) else statement.lineno
        for name in sorted(_global_names(text) | _updated_names(statement)):
            self._add_name(file, name, private, before)
        for name in _bound_names(statement):
            if self._homes.setdefault(name, file.path) != file.path:
                raise CannotExtract(f"two of its files define `{name}`. Rename one")
        self._statements.append(text)

    def _add_name(
        self, file: _UserFile, name: str, private: set[str], before: float = math.inf
    ) -> None:
        for binder in (each for each in file.binders(name) if each.lineno < before):
            if isinstance(binder, ast.ImportFrom) and (source := _own_module(binder, name)):
                if (source.path, name) not in self._visited:
                    self._visited.add((source.path, name))
                    self._add_name(source, name, private)
            elif isinstance(binder, ast.Import | ast.ImportFrom):
                self.imports.add(_import_of(name, binder))
            elif name in private:
                raise CannotExtract(f"it uses `{name}`, which is part of your model")
            else:
                self._add_statement(file, binder, private)

    def parted(self) -> tuple[list[str], list[str]]:
        """Splits the statements after the last one that computes, and so may fail."""
        texts = self._statements
        computing = [i for i, text in enumerate(texts) if not text.startswith(("def ", "class "))]
        cut = max(computing, default=-1) + 1
        return texts[:cut], texts[cut:]


def own_quantizer(spec: ModelSpec) -> Any:
    """Returns the model file's `quantizer()`, which the spec holds in a wrapper."""
    if (function := getattr(spec.quantizer, "__wrapped__", None)) is None:
        raise CannotExtract("it was given as an object. Return it from a model file's quantizer()")
    return function


def require_no_arguments(target: object) -> None:
    """Refuses a target that was made with arguments.

    The script makes a target of its own, which must be the one that had the fault.
    """
    for name, parameter in inspect.signature(type(target)).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        default = parameter.default
        value = getattr(target, name, getattr(target, f"_{name}", default))
        # A default of None often stands for something that __init__ makes.
        is_plain = isinstance(value, int | float | str) and default is not None
        if default is parameter.empty or (is_plain and value != default):
            raise CannotExtract(
                f"it was made with the argument `{name}`. Give a subclass that sets it"
            )


class _UserFile:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            with tokenize.open(path) as file:
                source = file.read()
            self._lines, self._tree = source.split("\n"), ast.parse(source)
        except (OSError, SyntaxError, ValueError) as error:
            raise CannotExtract("its source is in no file. Save it in one") from error

    def definition(self, code: Any) -> _Definition:
        named = [
            node
            for node in ast.walk(self._tree)
            if isinstance(node, _Definition) and node.name == code.__name__
        ]
        if inspect.isfunction(code):
            named = [node for node in named if _first_line(node) == code.__code__.co_firstlineno]
        if len(named) != 1:
            raise CannotExtract(
                "its definition was not found in its file. Give it a name of its own"
            )
        return named[0]

    def binders(self, name: str) -> Iterator[ast.stmt]:
        """Yields the statements that define `name`, or change the object that the file made
        for it.
        """
        is_made = False
        for statement in self._tree.body:
            if name in _bound_names(statement):
                is_made = not isinstance(statement, ast.Import | ast.ImportFrom | _Definition)
                yield statement
            elif is_made and name in _updated_names(statement):
                yield statement

    def text(self, statement: ast.stmt) -> str:
        lines = self._lines[_first_line(statement) - 1 : statement.end_lineno]
        for base in statement.bases if isinstance(statement, ast.ClassDef) else ():
            # A closed target needs nothing from its base class to compile and execute.
            if (written := ast.unparse(base)).endswith("ClosedTarget"):
                at = statement.lineno - _first_line(statement)
                lines[at] = lines[at].replace(f"({written})", "")
        return textwrap.dedent("\n".join(lines))


def _path_of(code: Any) -> str:
    """Returns the file that defines the code.

    A class's module may be gone from `sys.modules`, but its methods know their file.
    """
    functions = filter(inspect.isfunction, [code, *vars(code).values()])
    module = sys.modules.get(code.__module__)
    return next((f.__code__.co_filename for f in functions), getattr(module, "__file__", ""))


def _own_module(statement: ast.ImportFrom, name: str) -> _UserFile | None:
    """Returns the user's other file that `name` is taken from, under that same name."""
    module = statement.module or ""
    package, path = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
    is_plain = not statement.level and any(a.name == name and not a.asname for a in statement.names)
    if not (is_plain and path) or package == "numgap" or _is_installed(package):
        return None
    return _UserFile(path)


def _modules(spec: ModelSpec) -> list[Any]:
    return list(getattr(spec.model, "modules", list)())


def _first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))


def _read_names(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def _global_names(text: str) -> set[str]:
    try:
        pending = [symtable.symtable(text, "extracted", "exec")]
    except SyntaxError as error:
        raise CannotExtract("it cannot be taken out of its place. Define it at the top") from error
    names = set()
    while pending:
        table = pending.pop()
        names |= {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
        pending += table.get_children()
    return names


def _bound_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, _Definition):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [_bound_by(alias) for alias in statement.names]
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        return [node.id for node in names if isinstance(node.ctx, ast.Store)]
    return []


def _updated_names(statement: ast.stmt) -> set[str]:
    """Returns the names that it changes, as in `name += 1`, `name[key] = value` or
    `name.append(item)`.
    """
    targets: list[ast.expr] = []
    if isinstance(statement, ast.Assign):
        targets = [each for each in statement.targets if not isinstance(each, ast.Name)]
    elif isinstance(statement, ast.AugAssign):
        targets = [statement.target]
    elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        targets = [statement.value.func] * isinstance(statement.value.func, ast.Attribute)
    names = set()
    for target in targets:
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        names |= {target.id} if isinstance(target, ast.Name) else set()
    return names


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _import_of(name: str, statement: ast.Import | ast.ImportFrom) -> str:
    aliases = [alias for alias in statement.names if _bound_by(alias) == name]
    single: ast.Import | ast.ImportFrom = ast.Import(aliases)
    if isinstance(statement, ast.ImportFrom):
        single = ast.ImportFrom(statement.module, aliases, statement.level)
    _require_installed(single)
    return ast.unparse(single)


def _require_installed(statement: ast.Import | ast.ImportFrom) -> None:
    if isinstance(statement, ast.ImportFrom):
        modules = ["." * statement.level + (statement.module or "")]
    else:
        modules = [alias.name for alias in statement.names]
    for module in modules:
        if not _is_installed(module.partition(".")[0]):
            raise CannotExtract(f"it imports {module}, which the script must do without")


def _is_installed(package: str) -> bool:
    if package in sys.stdlib_module_names or package in ("torch", "torchao", "executorch"):
        return True
    found = importlib.util.find_spec(package) if package not in ("", "numgap") else None
    places = [found.origin or "", *(found.submodule_search_locations or ())] if found else []
    folders = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
    return any(place.startswith(folders) or "-packages" in place for place in places)
