"""vLLM is too heavy to install here: tools/integrations/check_vllm.py runs the plug-in inside it."""

import pkgutil
import tomllib
from pathlib import Path

from gputok.integrations import vllm


def test_the_entry_point_names_the_plug_in():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    assert pkgutil.resolve_name(project["entry-points"]["vllm.general_plugins"]["gputok"]) is vllm.register
