"""A type checker sees the keywords and the results of the public calls."""

import re

import pytest

PROGRAM = """
import gputok

tok = gputok.Tokenizer.default()
tok(123)  # arg-type
tok("a", max_lenght=8)  # call-arg
tok.encode_batch(["a"], padding=True)  # call-arg
tok("a").input_idz  # attr-defined
wrong: str = tok(["a"], max_length=8).input_ids  # assignment
spans: list[list[tuple[int, int]]] = tok.chunk(["a"], 8, return_offsets=True)
"""


@pytest.mark.slow
def test_mistakes_are_found(tmp_path, request):
    api = pytest.importorskip("mypy.api")
    (tmp_path / "program.py").write_text(PROGRAM)
    config = request.config.rootpath / "pyproject.toml"
    output, _, _ = api.run([str(tmp_path / "program.py"), f"--config-file={config}"])
    expected = [(str(k), line.split("# ")[1]) for k, line in enumerate(PROGRAM.split("\n"), 1) if "#" in line]
    assert re.findall(r"program.py:(\d+): error: .*\[(.*)\]", output) == expected, output
