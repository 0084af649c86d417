"""What keeps the package readable, beyond the layers that import-linter holds it to."""

import ast
from collections import Counter
from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_by_way_of_others():
    graph = grimp.build_graph("coursekit", cache_dir=None)  # it counts imports inside functions too
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # a circle raises, and is named
    assert order.index("coursekit.fabric.placement") < order.index("coursekit.collectives.nccl.model")


def test_no_two_classes_share_a_name(project):
    modules = (ast.parse(path.read_text(encoding="utf-8")) for path in (project / "coursekit").rglob("*.py"))
    names = Counter(node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert names["Layout"] == 1
    assert [name for name, count in names.items() if count > 1] == []
