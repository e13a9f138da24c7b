"""`gputok/__init__.py`."""

import ast
from pathlib import Path

import pytest

import gputok
from tests.processes import run_python


def test_editors_see_the_names_that_programs_get():
    tree = ast.parse(Path(gputok.__file__).read_text("utf-8"))
    (for_editors,) = (node.body for node in tree.body if isinstance(node, ast.If))
    declared = {name.asname: node.module for node in for_editors for name in node.names}
    assert declared == {name: f"gputok.{module}" for name, module in gputok._MODULES.items()}
    assert all(getattr(gputok, name).__name__ == name and name in dir(gputok) for name in gputok.__all__)
    with pytest.raises(AttributeError, match="Tokeniser"):
        _ = gputok.Tokeniser


def test_importing_it_imports_no_library():
    assert (
        run_python("import gputok, sys; print({'torch', 'numpy', 'llvmlite'} & set(sys.modules))") == "set()"
    )
