"""Folders without a `tokenizer.json` whose class changes ids or adds a template: transformers converts them.

It is given a copy of the few files that it needs and one of its own classes, so no remote code can run.
"""

import importlib.util
import tempfile
from collections.abc import Mapping
from pathlib import Path

from gputok.errors import FormatError, UnsupportedError
from gputok.formats import live
from gputok.formats.checks import BOM
from gputok.formats.classes import class_named
from gputok.formats.settings import Loaded

WAY_OUT = "Load a folder that has a tokenizer.json, or use from_file on a .model for sentencepiece's own ids."


def convert(
    class_name: str,
    vocabulary: Mapping[str, bytes],
    configs: Mapping[str, bytes],
    keywords: Mapping[str, bool],
) -> Loaded:
    """The keys of `vocabulary` are transformers' own, such as "vocab_file"; those of `configs` are names."""
    if class_named(class_name).is_python:
        raise UnsupportedError(f"The rules of {class_name} are Python code. {WAY_OUT}")
    if not importlib.util.find_spec("transformers"):
        raise UnsupportedError(
            f"Only transformers knows how {class_name} reads these files: "
            f"pip install 'gputok[transformers]'. {WAY_OUT}"
        )
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        try:
            kind = getattr(transformers, class_name)
            files = {kind.vocab_files_names[role]: data for role, data in vocabulary.items()}
            for name, data in {**files, **configs}.items():
                Path(folder, name).write_bytes(data.removeprefix(BOM))
            tokenizer = kind.from_pretrained(folder, local_files_only=True, **keywords)
        except Exception as error:  # transformers raises every kind.
            raise FormatError(
                f"transformers could not read it as {class_name}: {error!r}. {WAY_OUT}"
            ) from error
        return live.from_transformers(tokenizer)
