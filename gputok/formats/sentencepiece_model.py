"""SentencePiece's `.model`, as sentencepiece 0.2.3 reads it."""

import itertools
import math
import struct
from collections.abc import Mapping
from typing import Any, Literal

from gputok import spec
from gputok.errors import FormatError, MissingExtraError, UnsupportedError
from gputok.formats.checks import check_ids, check_texts
from gputok.formats.splits import merges_by_splitting
from gputok.spec import WORD_MARK, AddedToken, Pattern, Spec, Step

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
UNIGRAM, BPE, WORD, CHAR = range(1, 5)


def parse_proto(data: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        from sentencepiece import sentencepiece_model_pb2
    except Exception as error:  # Which error depends on how old protobuf is.
        raise MissingExtraError(
            f"This sentencepiece needs a newer protobuf to read a model. Upgrade protobuf. ({error})"
        ) from error

    proto = sentencepiece_model_pb2.ModelProto()
    try:
        proto.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise FormatError(
            "This is neither JSON nor a whole SentencePiece model: it is corrupt or truncated."
        ) from None
    # A file cut off between two fields still parses. The normaliser is always written last but one.
    if not (proto.pieces and proto.HasField("trainer_spec") and proto.HasField("normalizer_spec")):
        raise FormatError("The SentencePiece model is truncated: it ends before its settings.")
    return proto


def read_sentencepiece(data: bytes) -> Spec:
    proto = parse_proto(data)
    trainer = proto.trainer_spec
    texts, kinds = [piece.piece for piece in proto.pieces], [piece.type for piece in proto.pieces]
    names = {role: getattr(trainer, f"{role}_piece") for role in ("bos", "eos", "pad")}
    check_texts([*texts, *names.values(), trainer.unk_surface])
    check_ids([len(texts)])
    ids = {text: index for index, text in enumerate(texts)}
    if len(ids) < len(texts) or "" in ids or kinds.count(UNKNOWN) != 1:
        raise FormatError("The SentencePiece model has an empty or repeated piece, or not one unknown piece.")
    unk_id = kinds.index(UNKNOWN)
    byte_ids = [ids.get(f"<0x{byte:02X}>", unk_id) for byte in range(256)] if trainer.byte_fallback else []
    if sorted(byte_ids) != [index for index, kind in enumerate(kinds) if kind == BYTE]:
        raise FormatError("The SentencePiece model's byte pieces do not agree with byte_fallback.")

    user_defined = tuple(text for text, kind in zip(texts, kinds) if kind == USER_DEFINED)
    atoms = user_defined if trainer.model_type in (BPE, CHAR) else ()
    control = [index for index, kind in enumerate(kinds) if kind == CONTROL]
    roles = [(f"{role}_token", text) for role, text in names.items() if ids.get(text) in control]
    return Spec(
        tokens=dict(enumerate(texts)),
        model=_model(proto, texts, kinds, unk_id, byte_ids or None),
        normalizers=_normalizers(proto.normalizer_spec, user_defined, trainer.treat_whitespace_as_suffix),
        added_tokens=(
            *(AddedToken(index, texts[index], special=True) for index in (unk_id, *control)),
            *(AddedToken(ids[text], text, verbatim=True) for text in atoms),
        ),
        decoder=spec.PieceDecoder(
            frozenset(control),
            byte_ids,
            unk_id,
            trainer.unk_surface,
            _strips(proto.normalizer_spec),
            _denormalizer(proto),
        ),
        matches_special_tokens=False,
        roles=(("unk_token", texts[unk_id]), *roles),
    )


def _strips(settings: Any) -> Literal["nothing", "one space", "all spaces"]:
    if settings.remove_extra_whitespaces:
        return "all spaces"
    return "one space" if settings.add_dummy_prefix else "nothing"


def _denormalizer(proto: Any) -> tuple[Step, ...]:
    settings = proto.denormalizer_spec
    return _normalizers(settings, (), False) if settings.precompiled_charsmap else ()


def _normalizers(settings: Any, protected: tuple[str, ...], as_suffix: bool) -> tuple[Step, ...]:
    space = WORD_MARK if settings.escape_whitespaces else " "
    dummy: Literal["before", "after"] | None = None
    if settings.add_dummy_prefix:
        dummy = "after" if as_suffix else "before"
    charsmap, trims = settings.precompiled_charsmap, settings.remove_extra_whitespaces
    escape = spec.Replace(Pattern(" ", "literal"), space)
    if not (charsmap or trims or dummy == "after"):
        return (spec.Prepend(" "), escape) if dummy else (escape,)
    first = spec.LongestCharsmap(charsmap, protected, dummy, trims)
    return first, spec.CollapseSpaces(space, dummy) if trims else escape


def _model(
    proto: Any, texts: list[str], kinds: list[int], unk_id: int, byte_ids: list[int] | None
) -> spec.Model:
    scores = [piece.score for piece in proto.pieces]
    if not all(map(math.isfinite, scores)):
        raise FormatError("The SentencePiece model has a score that is not a number.")

    def of_kind(*wanted: int) -> dict[str, int]:
        return {texts[index]: index for index, kind in enumerate(kinds) if kind in wanted}

    kind = proto.trainer_spec.model_type
    if kind == UNIGRAM:
        vocab, usable = of_kind(NORMAL, USER_DEFINED), [math.nan] * len(scores)
        for text, index in vocab.items():
            bonus = _float32(0.1 * (len(text.encode()) - 1))
            usable[index] = bonus if kinds[index] == USER_DEFINED else scores[index]
        if not (normal := [scores[index] for index in of_kind(NORMAL).values()]):
            raise UnsupportedError("A Unigram model with no ordinary piece.")
        return spec.UnigramModel(vocab, usable, min(normal), unk_id, byte_ids, running_float32=True)
    if kind == WORD:
        vocab = of_kind(NORMAL, USER_DEFINED)
        return spec.WordLevelModel(vocab, texts[unk_id], unk_id, byte_ids, splits_at_word_marks=True)
    if kind == CHAR:
        return spec.SentencePieceBpeModel(
            of_kind(NORMAL), [], texts[unk_id], True, byte_ids, late_unk_id=unk_id, unk_id=unk_id
        )

    vocab, unused = of_kind(NORMAL, UNUSED), of_kind(UNUSED)
    order = {score: rank for rank, score in enumerate(sorted(set(scores), reverse=True))}
    ranks = {text: order[scores[index]] for text, index in vocab.items()}
    # A character need not be a piece to be part of one. Such characters get ids past the end.
    hidden = sorted(
        {char for text in vocab for char in text} - vocab.keys() | {t for t in unused if len(t) == 1}
    )
    symbols = vocab | {char: len(texts) + k for k, char in enumerate(hidden)}
    halves = ((text, _last_merge(text, ranks)) for text in unused if len(text) > 1)
    return spec.SentencePieceBpeModel(
        vocab=symbols,
        merges=merges_by_splitting(symbols, ranks),
        unk_token=texts[unk_id],
        fuse_unk=True,
        byte_ids=byte_ids,
        late_unk_id=unk_id,
        unk_id=unk_id,
        hidden_from=len(texts),
        unused=[
            (vocab[text], symbols[p[0]], symbols[p[1]], len(p[0].encode()))
            for text, p in halves
            if len(p) == 2
        ],
    )


def _last_merge(text: str, ranks: Mapping[str, int]) -> list[str]:
    """The two parts that merging joins to make `text`; or more, if it never gets there."""
    parts = list(text)
    while len(parts) > 2:
        pairs = [(ranks[a + b], k) for k, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in ranks]
        if not pairs:
            break
        at = min(pairs)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts


def _float32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])
