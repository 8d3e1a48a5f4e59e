"""The import linter passes over `TYPE_CHECKING` blocks. A reader does not, so they count here."""

import grimp


def test_no_modules_import_each_other_even_for_types():
    graph = grimp.build_graph("resnetkit", exclude_type_checking_imports=False, cache_dir=None)
    packages = [module for module in graph.modules if graph.find_children(module)]
    assert "resnetkit.tasks" in packages
    circles = {package: graph.nominate_cycle_breakers(package) for package in packages}
    assert {package: imports for package, imports in circles.items() if imports} == {}
