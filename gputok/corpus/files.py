"""Finds a corpus's files, and tells the user what was made of those that a folder or a glob gave."""

import functools
import glob
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from gputok.corpus.kinds import (
    ARROW,
    CODECS,
    CSV,
    KINDS,
    TEXT,
    TSV,
    Dataset,
    InputFile,
    describe,
    describe_dataset,
    kind_by_name,
)
from gputok.corpus.manifest import MANIFEST, MANIFEST_FORMAT, Manifest, Options
from gputok.corpus.reading import checked
from gputok.corpus.records import MissingField
from gputok.corpus.splits import chosen_splits, files_of_split
from gputok.errors import InvalidValueError, NotFoundError
from gputok.formats.checks import StrPath, as_path, field, naming, parse_json, read_file

CorpusSource = StrPath | Dataset | Mapping[str, Dataset]  # The last is a `DatasetDict`.

# Files that are about a dataset, and hold none of its documents.
_NOTES = re.compile(
    r"(dataset_infos?|dataset_dict|config|croissant)\.json"
    r"|((?i:readme|licen[cs]e|copying|changelog|contributing|citation|datasheet|dataset_card)(\.[\w-]+)?"
    r"|(README|LICEN[CS]E)[-_][\w.-]+|NOTICE|AUTHORS|CHANGES|CREDITS|CODE_OF_CONDUCT)\.(?i:md|txt|text)"
)
_NAMES_SHOWN = 3


class Choice(NamedTuple):
    """Which of the files in a folder or a glob to read."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    split: str | None = None


def find_files(
    sources: Iterable[CorpusSource], options: Options, choice: Choice, earlier: Manifest | None = None
) -> list[InputFile]:
    """The files in the order given, with folders and globs sorted, each checked to be of its kind.

    A file that is named is always read, and so is one that the `earlier` run was started with. One that is
    only found may be left out, with a warning.
    """
    finder = _Finder(options, choice, earlier)
    for source in sources:
        finder.add(source)
    files: list[InputFile] = []
    lack_the_field: dict[InputFile, MissingField] = {}
    for file in finder.files.values():
        try:
            files.append(checked(file, options))
        except MissingField as error:
            if file.path in finder.named or file.kind not in (CSV, TSV, ARROW):
                raise
            lack_the_field[file] = error
    # A table without the field is metadata if it lies beside documents of another kind. Beside its
    # own kind it more likely holds documents under another name.
    kinds = {file.kind for file in files}
    for file, problem in lack_the_field.items():
        if not kinds or file.kind in kinds:
            raise problem
        finder.left_out[f"with no field {options.field or 'messages'!r}"].append(Path(file.path))
    notes = [f"Left out {_listed(group, reason)}." for reason, group in finder.left_out.items()]
    if not files:
        raise NotFoundError(" ".join([f"The inputs hold no file to read ({', '.join(KINDS)}).", *notes]))
    for note in [*notes, *_note_mixed_kinds([file for file in files if file.path not in finder.named])]:
        warnings.warn(note, stacklevel=3)
    return [file._replace(number=number) for number, file in enumerate(files)]


class _Finder:
    def __init__(self, options: Options, choice: Choice, earlier: Manifest | None) -> None:
        self.options, self.choice, self.earlier = options, choice, earlier
        self.started_with = {entry["path"] for entry in earlier["inputs"]} if earlier else set()
        self.files: dict[str, InputFile] = {}  # By path.
        self.named: set[str] = set()
        self.left_out: dict[str, list[Path]] = defaultdict(list)  # By the reason.
        self.holds_corpus = functools.cache(_holds_corpus)

    def add(self, source: CorpusSource) -> None:
        if isinstance(source, Mapping):
            chosen = chosen_splits("The DatasetDict", list(map(str, source)), self.choice.split)
            for name in filter(chosen.__contains__, source):
                self.add(source[name])
        elif not isinstance(source, str | os.PathLike):
            self._add_named(describe_dataset(source))
        elif not (path := as_path(source)).is_file():
            self._add_found(path)
        elif kind_by_name(path):
            self._add_named(describe(path.absolute()))
        else:
            raise InvalidValueError(
                f"{source}: the name must end in one of {', '.join(KINDS)}; and, Parquet and Arrow "
                f"aside, may add one of {', '.join(CODECS)}."
            )

    def _add_named(self, file: InputFile) -> None:
        self.files.setdefault(file.path, file)
        self.named.add(file.path)

    def _add_found(self, pattern: Path) -> None:
        top, matches = pattern, [pattern]
        if not pattern.exists():
            top = Path(*takewhile(lambda part: not re.search(r"[*?[]", part), pattern.parts))
            matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)))
        if not matches:
            raise NotFoundError(f"{pattern}: no such file or folder, and it matches none.")
        include, exclude, split = self.choice
        found: dict[Path, None] = {}
        for match, path in ((each, path) for each in matches for path in _walk(each)):
            is_chosen = (not include or _matches(path, match, include)) and not _matches(path, match, exclude)
            if is_chosen and not self._is_output(path):
                if reason := self._reason_to_leave_out(path.absolute()):
                    self.left_out[reason].append(path)
                else:
                    found[path.absolute()] = None
        is_settled = split is None and self.started_with.issuperset(map(str, found))
        chosen = found if is_settled else files_of_split(pattern, top.absolute(), found, split)
        for path in found:
            if path not in chosen:
                self.left_out[f"not of the split {split}"].append(path)
            elif str(path) not in self.files:
                self.files[str(path)] = describe(path)

    def _is_output(self, path: Path) -> bool:
        """Whether this run or any other wrote it."""
        has_our_name = path.name == MANIFEST or (path.name.startswith("shard-") and not kind_by_name(path))
        return has_our_name and self.holds_corpus(path.parent)

    def _reason_to_leave_out(self, path: Path) -> str | None:
        if not (kind := kind_by_name(path)):
            return "of unknown kinds"
        if str(path) in self.started_with:
            return None
        if _NOTES.fullmatch(path.name) and path.name not in self.choice.include:
            return "of notes about a dataset"
        if self.options.chat and kind == TEXT and not self.options.transform:
            return "of plain text"
        if self.earlier and self.earlier["version"] == 1 and not describe(path).fits_version_1:
            return "that these shards were started without"
        return None


def _holds_corpus(folder: Path) -> bool:
    try:
        with open(folder / MANIFEST, "rb") as manifest:
            return f'"format": "{MANIFEST_FORMAT}"'.encode() in manifest.read(64)
    except OSError:
        return False


def _note_mixed_kinds(files: Sequence[InputFile]) -> Iterator[str]:
    by_kind = defaultdict(list)
    for file in files:
        by_kind[file.kind].append(Path(file.path))
    if len(by_kind) > 1:
        read = "; ".join(_listed(paths, f"as {kind}") for kind, paths in by_kind.items())
        yield f"The inputs mix kinds. Reading {read}. To choose, pass --include or --exclude, or a glob."


def _listed(paths: Sequence[Path], description: str) -> str:
    names = ", ".join(path.name for path in paths[:_NAMES_SHOWN]) + ", ..." * (len(paths) > _NAMES_SHOWN)
    return f"{len(paths):,} file{'s' * (len(paths) > 1)} {description} ({names})"


def _matches(file: Path, top: Path, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the end of the file's path, or of a folder between `top` and it."""
    return any(
        path.match(pattern)
        for pattern in filter(None, patterns)
        for path in (file, *(folder for folder in file.parents if top in folder.parents))
    )


def _walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links, but not in circles. Hidden files are no input."""
    if not path.is_dir():
        yield path
    elif (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        yield from _saved_dataset(path)
    elif path.resolve() not in above:
        children = [child for child in sorted(path.iterdir()) if not child.name.startswith(".")]
        if (notes := path / "dataset_dict.json") in children:
            children.remove(notes)
        for child in children:
            yield from _walk(child, (*above, path.resolve()))


def _saved_dataset(folder: Path) -> list[Path]:
    """The files of `datasets.save_to_disk`. Any other Arrow files there are caches of the same rows."""
    with naming(state := folder / "state.json"):
        entries = field(parse_json(read_file(state)), "_data_files", list)
        return [folder / field(entry, "filename", str) for entry in entries]
