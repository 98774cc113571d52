"""Imports follow the layer order."""

import ast

from support import TESTS

# A module may import its own package and lower layers, but no other package in its layer.
LAYERS = [
    {"errors", "presets"},
    {"config"},
    {"utils"},
    {"accel", "storage"},
    {"envs", "replay"},
    {"networks"},
    {"agents"},
    {"actors", "learner"},
    {"runs"},
    {"settings"},
    {"runtime"},
    {"policies"},
    {"reports", "video"},
    {"distributed"},
    {"driver"},
    {"api", "prior_ensemble"},
    {"sweeps"},
    {"experiments"},
    {"cli"},
    {"__init__", "__main__"},
]
LAYER_INDEX = {name: index for index, names in enumerate(LAYERS) for name in names}


def iterate_imports():
    """Yield (top-level package or module, imported name split at dots)."""
    for entry in (TESTS.parent / "bathyal").iterdir():
        for file in [entry] if entry.suffix == ".py" else entry.rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                if isinstance(node, ast.Import | ast.ImportFrom):
                    yield from (
                        (entry.stem, (prefix + alias.name).split(".")) for alias in node.names
                    )


def test_no_package_imports_a_higher_layer():
    edges = {(package, name[1]) for package, name in iterate_imports() if name[0] == "bathyal"}
    assert ("actors", "replay") in edges
    assert [
        (importer, imported)
        for importer, imported in edges
        if importer != imported and LAYER_INDEX[imported] >= LAYER_INDEX[importer]
    ] == []


def test_only_distributed_imports_ray_and_replay_needs_no_torch():
    assert {package for package, name in iterate_imports() if name[0] == "ray"} == {"distributed"}
    assert "replay" not in {package for package, name in iterate_imports() if name[0] == "torch"}
