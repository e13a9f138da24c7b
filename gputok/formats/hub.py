"""Reads a tokenizer's files from a folder, or from the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gputok.errors import NotFoundError
from gputok.formats.checks import read_file
from gputok.runtime import threads


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)

    def read(self, names: Sequence[str]) -> dict[str, bytes]:
        """Those of the files that exist."""
        return {name: read_file(self.path / name) for name in names if (self.path / name).is_file()}

    def matching(self, pattern: str, *likely: str) -> list[str]:
        """The names that a pattern with one `*` could stand for. Only a folder can be listed."""
        return sorted(path.relative_to(self.path).as_posix() for path in self.path.glob(pattern))

    def explain_absence(self) -> str:
        return "it has no tokenizer.json, .model, tekken.json, vocab.txt, or vocab.json with merges.txt"


class HubRepository(Folder):
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name, self.options, self.unreachable = name, options, False

    def read(self, names: Sequence[str]) -> dict[str, bytes]:
        from huggingface_hub import errors, hf_hub_download

        def download(name: str) -> str | None:
            try:
                return hf_hub_download(self.name, name, **self.options)
            except errors.LocalEntryNotFoundError:
                self.unreachable = True
            except errors.EntryNotFoundError:
                pass
            except (errors.HfHubHTTPError, errors.HFValidationError, OSError) as error:
                raise NotFoundError(
                    f"{self.name!r} is not a folder, and the Hub has no such repository or revision "
                    f"that you may read. If it is private or gated, pass token=. ({type(error).__name__})"
                ) from error
            return None

        paths = dict.fromkeys(names)
        threads.for_each(len(names), lambda k: paths.update({names[k]: download(names[k])}))
        return {name: read_file(path) for name, path in paths.items() if path}

    def matching(self, pattern: str, *likely: str) -> list[str]:
        return [pattern.replace("*", stem) for stem in likely]

    def explain_absence(self) -> str:
        if self.unreachable:
            return (
                "it is not a folder and not in the cache, and the Hub is offline, out of reach or refusing it"
            )
        return "it is not a folder, and the Hub has no tokenizer files under that name"
