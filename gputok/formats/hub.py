"""Reads a tokenizer's files from a folder, or from the Hugging Face Hub."""

import functools
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypedDict

from gputok.errors import NotFoundError
from gputok.formats.checks import read_file
from gputok.runtime import threads


class HubOptions(TypedDict):
    revision: str | None
    subfolder: str | None
    token: str | bool | None
    cache_dir: Any  # A path.
    local_files_only: bool


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)

    def read(self, names: Sequence[str]) -> dict[str, bytes]:
        """Those of the files that exist."""
        return {name: read_file(self.path / name) for name in names if (self.path / name).is_file()}

    def matching(self, pattern: str) -> list[str]:
        """The names of the files that match a glob."""
        return sorted(path.relative_to(self.path).as_posix() for path in self.path.glob(pattern))

    def check_complete(self, name: str) -> None:
        """Raises if a file that was asked for is known to exist, but could not be read."""

    def explain_absence(self) -> str:
        return "it has no tokenizer.json, .model, tekken.json, vocab.txt, or vocab.json with merges.txt"


class HubRepository(Folder):
    """A file that the Hub will not give, as in a gated repository, is taken from the cache if it is there."""

    def __init__(self, name: str, options: HubOptions) -> None:
        self.name, self._options = name, options
        self._cached: Folder | None = (
            None  # The cache's copy of the folder, once a file has been found in it.
        )
        self._refusal: Exception | None = None
        self._refused: set[str] = set()
        self._is_unreachable = False

    def read(self, names: Sequence[str]) -> dict[str, bytes]:
        paths = dict.fromkeys(names)
        threads.for_each(len(names), lambda k: paths.update({names[k]: self._download(names[k])}))
        return {name: read_file(path) for name, path in paths.items() if path}

    def check_complete(self, name: str) -> None:
        if self._cached and name in self._refused and name in self._listed:
            raise NotFoundError(f"{self.name}/{name} is not in the cache, and {self._explain_refusal()}.")

    def _download(self, name: str) -> str | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = hf_hub_download(self.name, name, **self._options)
        except errors.LocalEntryNotFoundError:
            self._is_unreachable = True
        except errors.EntryNotFoundError:
            pass
        except (errors.RepositoryNotFoundError, errors.GatedRepoError) as error:
            self._refusal = error
            self._refused.add(name)
        except (errors.HfHubHTTPError, errors.HFValidationError, OSError) as error:
            self._refusal = error
            raise NotFoundError(f"{self.name!r} is not a folder, and {self._explain_refusal()}.") from error
        else:
            self._cached = Folder(Path(path).parents[name.count("/")])
            return str(path)
        return None

    @functools.cached_property
    def _listed(self) -> list[str]:
        """The Hub's names of the files. Empty if it cannot be asked."""
        from huggingface_hub import list_repo_files

        options = self._options
        if options["local_files_only"] or self._is_unreachable or (self._refusal and not self._cached):
            return []
        try:
            names = list_repo_files(self.name, revision=options["revision"], token=options["token"])
        except Exception:  # Which errors the Hub's client raises depends on its version.
            return []
        root = PurePosixPath(options["subfolder"] or "")
        return [str(path.relative_to(root)) for path in map(PurePosixPath, names) if root in path.parents]

    def matching(self, pattern: str) -> list[str]:
        listed = (n for n in self._listed if PurePosixPath("/", n).match(f"/{pattern}"))
        return sorted({*listed, *(self._cached.matching(pattern) if self._cached else ())})

    def _explain_refusal(self) -> str:
        return (
            "the Hub has no such repository or revision that you may read. "
            f"If it is private or gated, pass token= ({type(self._refusal).__name__})"
        )

    def explain_absence(self) -> str:
        if self._refusal:
            return f"it is not a folder, and {self._explain_refusal()}"
        if self._is_unreachable:
            return (
                "it is not a folder and not in the cache, and the Hub is offline, out of reach or refusing it"
            )
        return "it is not a folder, and the Hub has no tokenizer files under that name"
