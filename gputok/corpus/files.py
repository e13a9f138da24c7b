"""Finds a corpus's files, and tells the user what was made of those that a folder or a glob gave."""

import glob
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from gputok.corpus.kinds import ARROW, CODECS, CSV, KINDS, TEXT, TSV, InputFile, describe, kind_by_name
from gputok.corpus.manifest import MANIFEST, Options
from gputok.corpus.reading import checked
from gputok.corpus.records import MissingField
from gputok.errors import InvalidValueError, NotFoundError
from gputok.formats.checks import StrPath, as_path, field, naming, parse_json, read_file

# What the `datasets` library writes about a dataset. They hold no documents.
_DATASET_NOTES = "dataset_info.json", "dataset_infos.json", "dataset_dict.json"
_NAMES_SHOWN = 3


def find_files(
    inputs: Iterable[StrPath],
    options: Options,
    out: Path | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    version_1_inputs: Collection[str] | None = None,
) -> list[InputFile]:
    """The files in the order given, with folders and globs sorted, each checked to be of its kind.

    A file that is named is always read. One that is only found may be left out, with a warning.
    `version_1_inputs` are the paths in a manifest of version 1 that is being resumed.
    """
    paths = _expand(inputs, out, include, exclude)
    files: list[InputFile] = []
    left_out: dict[str, list[Path]] = defaultdict(list)
    lack_the_field: dict[InputFile, MissingField] = {}
    for path, is_named in paths.items():
        if not kind_by_name(path):
            left_out["of unknown kinds"].append(path)
            continue
        file = describe(path)
        is_optional = not is_named and file.path not in (version_1_inputs or ())
        if is_optional and (reason := _reason_to_leave_out(file, options, version_1_inputs is not None)):
            left_out[reason].append(path)
            continue
        try:
            files.append(checked(file, options))
        except MissingField as error:
            if is_named or file.kind not in (CSV, TSV, ARROW):
                raise
            lack_the_field[file] = error
    # A table without the field is metadata if it lies beside documents of another kind. Beside its
    # own kind, or only a README, it more likely holds documents under another name.
    kinds = {file.kind for file in files if not Path(file.path).name.lower().startswith("readme")}
    for file, problem in lack_the_field.items():
        if not kinds or file.kind in kinds:
            raise problem
        left_out[f"with no field {options.field!r}"].append(Path(file.path))
    notes = [f"Left out {_listed(group, reason)}." for reason, group in left_out.items()]
    if not files:
        raise NotFoundError(" ".join([f"The inputs hold no file to read ({', '.join(KINDS)}).", *notes]))
    for note in [*notes, *_note_mixed_kinds([file for file in files if not paths[Path(file.path)]])]:
        warnings.warn(note, stacklevel=3)
    return files


def _reason_to_leave_out(file: InputFile, options: Options, resumes_version_1: bool) -> str | None:
    if Path(file.path).name in _DATASET_NOTES:
        return "of notes about a dataset"
    if options.chat and file.kind == TEXT:
        return "of plain text"
    if resumes_version_1 and not file.fits_version_1:
        return "that these shards were started without"
    return None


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


def _expand(
    inputs: Iterable[StrPath], out: Path | None, include: Sequence[str], exclude: Sequence[str]
) -> dict[Path, bool]:
    """Each path, and whether the user named it."""
    paths: dict[Path, bool] = {}
    for given in inputs:
        path = as_path(given)
        if path.is_file():
            if not kind_by_name(path):
                raise InvalidValueError(
                    f"{given}: the name must end in one of {', '.join(KINDS)}; and, Parquet and Arrow "
                    f"aside, may add one of {', '.join(CODECS)}."
                )
            paths[path.absolute()] = True
            continue
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            raise NotFoundError(f"{given}: no such file or folder, and it matches none.")
        for top, file in ((match, file) for match in matches for file in _walk(match)):
            is_chosen = (not include or _matches(file, top, include)) and not _matches(file, top, exclude)
            if is_chosen and not (out and _is_output(file, out)):
                paths.setdefault(file.absolute(), False)
    return paths


def _matches(file: Path, top: Path, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the end of the file's path, or of a folder between `top` and it."""
    return any(
        path.match(pattern)
        for pattern in filter(None, patterns)
        for path in (file, *(folder for folder in file.parents if top in folder.parents))
    )


def _is_output(file: Path, out: Path) -> bool:
    has_our_name = file.name == MANIFEST or (file.match("shard-*") and not kind_by_name(file))
    return has_our_name and file.parent.resolve() == out.resolve()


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
            if len(splits := [child.name for child in children if child.is_dir()]) > 1:
                warnings.warn(
                    f"{path} has the splits {', '.join(splits)}. To read just one, name its folder.",
                    stacklevel=1,
                )
        for child in children:
            yield from _walk(child, (*above, path.resolve()))


def _saved_dataset(folder: Path) -> list[Path]:
    """The files of `datasets.save_to_disk`. Any other Arrow files there are caches of the same rows."""
    with naming(state := folder / "state.json"):
        entries = field(parse_json(read_file(state)), "_data_files", list)
        return [folder / field(entry, "filename", str) for entry in entries]
