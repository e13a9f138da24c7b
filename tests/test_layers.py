"""Which parts of the package may import which. Imports inside functions count too."""

import ast
import graphlib
from pathlib import Path

import gputok

ROOT = Path(gputok.__file__).parent
LAYERS = [
    "errors limits spec version files garbage",
    "unicode",
    "patterns",
    "runtime",
    "structures",
    "formats",
    "stages",
    "models",
    "compile",
    "inputs",
    "backends engine",
    "ragged vocabulary normalized batch",
    "decoders",
    "collate",
    "chat",
    "tokenizer",
    "corpus",
    "loader integrations training",
    "cli",
    "__init__ __main__",
]
# `as_transformers` wraps a tokenizer in a class that builds on it.
UPWARD = {"tokenizer": {"integrations/transformers"}}


def module_at(dotted):
    """A name within the package, such as "stages/utf8", or None if there is no such module."""
    name = "/".join(dotted.split(".")[1:])
    candidates = (name, f"{name}/__init__".lstrip("/"))
    return next((found for found in candidates if (ROOT / f"{found}.py").is_file()), None)


def imports_of(tree):
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "gputok":
            yield from (
                module_at(f"{node.module}.{name.name}") or module_at(node.module) for name in node.names
            )
        elif isinstance(node, ast.Import):
            yield from (module_at(name.name) for name in node.names if name.name.split(".")[0] == "gputok")
        else:
            yield from imports_of(node)


IMPORTS = {
    path.relative_to(ROOT).with_suffix("").as_posix(): set(imports_of(ast.parse(path.read_text("utf-8"))))
    for path in ROOT.rglob("*.py")
}
IMPORTS = {module: others - UPWARD.get(module, set()) for module, others in IMPORTS.items()}
PAIRS = [(module, other) for module, others in IMPORTS.items() for other in others]


def test_imports_point_one_way():
    depth = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
    assert [(a, b) for a, b in PAIRS if depth[b.split("/")[0]] > depth[a.split("/")[0]]] == []


def test_there_is_no_import_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(IMPORTS)


def test_only_the_back_ends_know_the_cpus():
    assert [(a, b) for a, b in PAIRS if b.startswith("backends/cpu/") and not a.startswith("backends/")] == []


def test_only_one_module_chooses_a_back_end():
    assert {a for a, b in PAIRS if b.startswith("backends/cuda/") and not a.startswith("backends/cuda/")} == {
        "backends/devices"
    }
    assert [
        (a, b) for a, b in PAIRS if a.startswith("backends/cuda/") and b.startswith("backends/cpu/")
    ] == []
