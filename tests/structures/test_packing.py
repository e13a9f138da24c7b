import dataclasses
import math
import random
from typing import NamedTuple

import msgspec
import numpy as np
import pytest
import safetensors.numpy
import torch

from gputok import spec
from gputok.models.model import BuiltModel
from gputok.structures.packing import UnpackableError, pack, unpack
from gputok.structures.tensors import table

LEAVES = [None, True, 0, -7, (1 << 64) - 1, 0.1, -0.0, math.inf, "", "é\0🙂", '["tuple"]', b"\xff\0"]


def drawn(rng, depth):
    if not depth:
        return rng.choice(LEAVES)
    size = rng.choice([0, 1, 3, 300] if depth == 1 else [0, 2])
    if rng.random() < 0.5:  # Lists of one type are one message.
        items = [drawn(rng, depth - 1)] * size
    else:
        items = [drawn(rng, depth - 1) for _ in range(size)]
    return rng.choice(
        [list, tuple, lambda items: dict(enumerate(items)), lambda items: [tuple(items[:3])] * 300]
    )(items)


def test_plain_values_come_back_with_their_types():
    rng = random.Random(0)
    for value in (drawn(rng, rng.randrange(3)) for _ in range(300)):
        assert repr(unpack(pack(value))) == repr(value)


def test_tensors_keep_their_shapes_alignment_and_sharing():
    shared = table(range(100_000), np.int64)
    tensors = [
        shared,
        shared,
        torch.rand(3, 2).double().t(),
        torch.empty(0, 2),
        torch.tensor(5),
        torch.eye(2) > 0,
    ]
    found = unpack(pack(tensors))
    assert all(a.dtype == b.dtype and a.equal(b) for a, b in zip(found, tensors))
    assert found[0] is found[1] and all(tensor.data_ptr() % 64 == 0 for tensor in found)


def test_known_objects_are_left_out():
    model, other = BuiltModel(table(range(100_000)), {}), BuiltModel(None, {})
    packed = pack([model, spec.Slot(3)], [model])
    assert len(packed) < 300
    assert unpack(packed, [other]) == [other, spec.Slot(3)]


def test_a_vocabulary_is_unpacked_when_it_is_first_read():
    vocab, unused = {f"t{k}": k for k in range(1000)}, [(k, 1, 2, 3) for k in range(1000)]
    model = unpack(pack(spec.SentencePieceBpeModel(vocab, np.ones((9, 4), np.int32), "t0", unused=unused)))
    assert isinstance(model, spec.BpeModel) and model.unk_token == "t0"
    assert not {"vocab", "unused"} & vars(model).keys()
    assert model.vocab == vocab and model.vocab is model.vocab and model.merges.sum() == 36
    assert dataclasses.replace(model, unk_token=None).unused == unused


class Stranger(NamedTuple):
    value: int


@pytest.mark.parametrize(
    "value", [len, 1 << 70, "\ud800", lambda: 0, Stranger(1), np.array([None]), spec.BpeModel, object()]
)
def test_only_data_is_packed(value):
    with pytest.raises(UnpackableError):
        pack([value])


@pytest.mark.parametrize("name", [b"os:system", b"gputok.spec:Mapping", b"this:s", b"gputok.spec:Gone"])
def test_only_this_packages_records_are_unpacked(name):
    outline = msgspec.msgpack.encode(["record", name.decode(), {}])
    with pytest.raises(UnpackableError):
        unpack(safetensors.numpy.save({"outline": np.frombuffer(outline, np.uint8)}))
