"""The kernel for JSON Lines, against Python's `json`."""

import json
import random
from itertools import pairwise

import pytest

from gputok.corpus.fields import look_up
from gputok.corpus.readers.json_field import PADDING, field_texts
from tests.corpus.helpers import TEXTS

ATOMS = [0, -1.5e-7, 1e30, 10**30, True, False, None, float("nan"), float("-inf"), "", "\\", '"é\n😀', {}, []]
NOISE = [*b'{}[]",:\\ \t\r\n0-.eEu\x00\x1f', 0x80, 0xC3, 0xED, 0xFF]


def by_kernel(data, field):
    if (found := field_texts(bytearray(data + PADDING), field)) is None:
        return None
    text, offsets = found[0].tobytes(), found[1]
    return [text[start:stop].decode() for start, stop in pairwise(offsets)]


def by_python(data, field):
    try:
        texts = [look_up(json.loads(line.decode()), field) for line in data.split(b"\n") if line.strip()]
        return texts if all(isinstance(text, str) and text.encode() is not None for text in texts) else None
    except ValueError:
        return None


def value(draw, depth=0):
    kind, size = draw.randrange(4 if depth < 3 else 2), draw.randrange(3)
    if kind < 2:
        return draw.choice(ATOMS)
    items = {draw.choice(["text", "doc", "é"]): value(draw, depth + 1) for _ in range(size)}
    return items if kind == 2 else list(items.values())


def line(draw, text, field):
    for name in reversed(field.split(".")):
        text = {"a": value(draw), name: text, "texts": value(draw)}
    separators = draw.choice([(",", ":"), (", ", ": "), (" ,\t", " :\r")])
    return json.dumps(text, ensure_ascii=draw.random() < 0.5, separators=separators).encode()


each_field = pytest.mark.parametrize("field", ["text", "é", "doc.text", "doc.doc.text"])


@each_field
def test_good_lines_are_taken(field):
    draw = random.Random(0)
    assert by_kernel(b"\r\n \n".join(line(draw, text, field) for text in TEXTS), field) == TEXTS


@each_field
def test_a_damaged_line_is_refused_or_read_as_python_reads_it(field):
    draw, taken = random.Random(1), 0
    for _ in range(4000):
        data = bytearray(line(draw, draw.choice(TEXTS)[:20], field))
        at = draw.randrange(len(data))
        data[at : at + draw.choice([0, 1, 1, 2, 999])] = draw.choices(NOISE, k=draw.randrange(3))
        if (found := by_kernel(data, field)) is not None:
            taken += 1
            assert found == by_python(data, field), data
    assert taken > 300


@pytest.mark.parametrize(
    ("data", "field"),
    [
        (b'{"text": "a", "text": "b"}', "text"),
        (b'{"doc": {"text": "a"}, "doc": {}}', "doc.text"),
        (b'{"doc": {}, "doc": {"n": 1}}', "doc.text"),
        (b'{"doc": {}, "other": {"text": "a"}}', "doc.text"),
        (b'{"text": "\\ud83d\\u0041"}', "text"),
        (b'{"text": "\\ude00\\ude00"}', "text"),
        (b'{"text": "a", "n": 01}', "text"),
        (b'{"text": "a", "n": [1,]}', "text"),
        (b'{"text": "a", "n": ' + b"[" * 99 + b"]" * 99 + b"}", "text"),
        *((b'{"text": "' + b"a" * size + b'\xc3"}', "text") for size in (0, 509, 510, 1021)),
    ],
)
def test_what_needs_care_is_left_to_python(data, field):
    assert by_kernel(data, field) is None
