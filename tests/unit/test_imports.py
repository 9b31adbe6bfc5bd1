"""The shape of the source tree. Imports inside functions and for type checkers count too."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import grimp

import numgap


def test_there_is_no_import_cycle():
    graph = grimp.build_graph("numgap", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "numgap.api.request" in imports["numgap.api.compare"]
    # Its error names the modules of a cycle.
    graphlib.TopologicalSorter(imports).prepare()


def test_a_class_name_has_one_meaning():
    trees = (ast.parse(path.read_bytes()) for path in Path(numgap.__file__).parent.rglob("*.py"))
    classes = (node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    counts = Counter(node.name.lstrip("_") for node in classes)
    assert counts["Target"] == 1 and [name for name, count in counts.items() if count > 1] == []
