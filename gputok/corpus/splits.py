"""Tells a dataset's splits by the names of its files and folders, as the `datasets` library does."""

import re
from collections.abc import Collection
from pathlib import Path

from gputok.corpus.kinds import TEXT, kind_by_name
from gputok.errors import InvalidValueError

ALL = "all"
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SEPARATORS = re.compile(r"[-._ 0-9]+")
_SHARDED = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*\..+")  # As the Hub has them, under `data`.


def split_of(file: Path, top: Path) -> str | None:
    """The split that a file's path below `top` names. A folder's name counts before the file's own."""
    *folders, name = file.relative_to(top).parts
    if (sharded := _SHARDED.fullmatch(name)) and file.parent.name == "data" and sharded[1] != "data":
        return sharded[1]
    if name.endswith(".arrow") and folders and (file.parent.parent / "dataset_dict.json").is_file():
        return folders[-1]
    words = (word for part in (*folders, name) for word in _SEPARATORS.split(part.lower()))
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def chosen_splits(source: object, found: Collection[str], split: str | None) -> set[str]:
    """Those of the `found` splits to read. `split` is a name, several joined by "+", or "all"."""
    listed = ", ".join(sorted(found))
    if split is None and len(found) > 1:
        raise InvalidValueError(
            f"{source} has the splits {listed}. Choose one with --split (split=), so that held-out data is "
            f"not trained on. If those names mean nothing here, pass --split {ALL}."
        )
    if split is None or split == ALL:
        return set(found)
    chosen: set[str] = set()
    for name in split.split("+"):
        alike = {name} & set(found) or {
            other for other in found if _SPLITS.get(other, other) == _SPLITS.get(name, name)
        }
        if not alike:
            raise InvalidValueError(f"{source} has no split {name!r}, only {listed}.")
        chosen |= alike
    return chosen


def files_of_split(source: object, top: Path, files: Collection[Path], split: str | None) -> set[Path]:
    """Files whose names tell no split are all `train`, unless the folder's own name tells another.

    Records are `train` also where only their held-out fellows are named, as in `data.csv` and `test.csv`.
    """
    names = {file: split_of(file, top) for file in files}
    if not any(names.values()):
        names = dict.fromkeys(files, split_of(top / "file", top.parent) or "train")
    elif set(names.values()) <= {None, "validation", "test"}:
        kinds = {kind_by_name(file) for file in files if names[file]} - {TEXT}
        names |= {file: "train" for file in files if not names[file] and kind_by_name(file) in kinds}
    chosen = chosen_splits(source, {name for name in names.values() if name}, split) if files else set()
    return {file for file, name in names.items() if name in chosen or split in (None, ALL)}
