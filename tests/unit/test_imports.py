"""No modules import each other in a circle, inside functions and for type checkers included."""

import graphlib

import grimp


def test_there_is_no_import_cycle():
    graph = grimp.build_graph("numgap", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "numgap.api.request" in imports["numgap.api.compare"]
    # Its error names the modules of a cycle.
    graphlib.TopologicalSorter(imports).prepare()
