import os

import pytest

from gputok.runtime.cache import Entry

ROOM = 1 << 20


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUTOK_CACHE", str(tmp_path))
    return tmp_path


def written(key, content=b"content", room=ROOM, kind="kernel"):
    entry = Entry("name", kind, key)
    entry.write(content, room)
    return entry


def test_swapped_or_writable_files_are_not_trusted():
    first, second = written("a", b"a"), written("b", b"b")
    assert [first.read(), second.read()] == [b"a", b"b"]
    first.path.write_bytes(second.path.read_bytes())
    second.path.chmod(0o666)
    assert [first.read(), second.read()] == [None, None]
    assert written("a", b"again").read() == b"again"


@pytest.mark.skipif(os.name != "posix" or os.getuid(), reason="only root can give a file away")
def test_another_users_file_is_not_trusted():
    entry = written("a")
    os.chown(entry.path, 12345, -1)
    assert entry.read() is None


def test_what_was_used_longest_ago_goes_first():
    entries = [written(key, bytes(1000)) for key in "abc"]
    for age, entry in enumerate(entries):
        os.utime(entry.path, (age, age))
    entries[0].read()
    entries.append(written("d", bytes(1000), room=3500))
    assert [entry.path.exists() for entry in entries] == [True, False, True, True]


def test_only_its_own_kind_of_file_is_deleted(folder):
    old, other = written("old", bytes(1000)), written("old", bytes(1000), kind="tables")
    draft, notes = folder / f".{old.path.name}.1234abcd.draft", folder / "my-notes.kernel"
    for path in (draft, notes):
        path.write_bytes(bytes(1000))
    new = written("new", bytes(1000), room=1500)
    assert set(folder.iterdir()) == {new.path, other.path, notes}


def test_a_file_over_the_limit_is_not_kept_and_displaces_nothing(folder):
    small, _ = written("small"), written("large", bytes(1000), room=500)
    assert list(folder.iterdir()) == [small.path]


def test_with_no_home_folder_nothing_is_kept(monkeypatch):
    for name in ("GPUTOK_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # What it does for an unknown user.
    assert written("a").read() is None
