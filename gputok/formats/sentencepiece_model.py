"""SentencePiece's `.model`, as sentencepiece 0.2.3 reads it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from gputok import spec as specs
from gputok.errors import FormatError, MissingExtraError, UnsupportedError
from gputok.formats.checks import check_ids, check_texts
from gputok.formats.format import ModelOnlyFormat
from gputok.formats.hf_steps import read_parts
from gputok.formats.merges import merges_by_splitting
from gputok.spec import WORD_MARK, AddedToken, Pattern, Source, Spec, Step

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


class SentencePiece(ModelOnlyFormat):
    file_name = "tokenizer.model"

    def read_model(self, source: Source) -> Spec:
        return _read(parse_proto(source.data))

    def write_model(self, spec: Spec) -> Source:
        proto = _proto_of(spec)
        is_same = proto == parse_proto(spec.source.data)
        return spec.source if is_same else replace(spec.source, data=proto.SerializeToString())

    def spelling(self, content: str, special: bool) -> str:
        return content if special else content.replace(" ", WORD_MARK)

    def with_tokens(self, spec: Spec, tokens: Sequence[AddedToken]) -> Spec:
        """Special tokens become control pieces, and others user-defined ones. A piece stays as it is."""
        size, known = len(spec.tokens), set(spec.tokens.values())
        new: list[AddedToken] = []
        for token in (token for token in tokens if token.id >= size):
            text = self.spelling(token.content, token.special)
            if token.id != size + len(new) or text in known:
                raise UnsupportedError(
                    f"The added token {text!r} leaves a gap in the ids, or is a piece already."
                )
            known.add(text)
            new.append(AddedToken(token.id, text, token.special))
        check_ids([size + len(new)])
        grown = spec.changed(
            tokens={**spec.tokens, **{token.id: token.content for token in new}},
            model=_with_pieces(spec.model, new),
            added_tokens=(*spec.added_tokens, *new),
        )
        return self.with_steps(grown)

    def with_parts(self, spec: Spec, parts: Mapping[str, Any]) -> Spec:
        if parts.get("pre_tokenizer"):
            raise UnsupportedError("A SentencePiece model has no pre-tokenizer: it reads each text whole.")
        return super().with_parts(
            spec, {name: part for name, part in parts.items() if name != "pre_tokenizer"}
        )

    def with_prefix_space(self, spec: Spec, wanted: bool) -> Spec:
        return self.with_steps(spec.changed(add_prefix_space=wanted))

    def with_steps(self, spec: Spec) -> Spec:
        """What the model does to spaces stays after a new normaliser, since its pieces need it."""
        own, given = _with_own_steps(spec, _proto_of(spec)), read_parts(spec.parts)
        return own.changed(
            normalizers=given.get("normalizers", ()) + own.normalizers,
            decoder=given.get("decoder", own.decoder),
        )


def _proto_of(spec: Spec) -> Any:
    """The source's model, with the spec's pieces and its handling of spaces."""
    proto, control = parse_proto(spec.source.data), {token.id for token in spec.added_tokens if token.special}
    for index in range(len(proto.pieces), len(spec.tokens)):
        proto.pieces.add(
            piece=spec.tokens[index], score=0.0, type=CONTROL if index in control else USER_DEFINED
        )
    if spec.add_prefix_space is not None:
        proto.normalizer_spec.add_dummy_prefix = spec.add_prefix_space
    if "normalizer" in spec.parts:
        proto.normalizer_spec.name, proto.normalizer_spec.precompiled_charsmap = "identity", b""
    return proto


def _read(proto: Any) -> Spec:
    trainer = proto.trainer_spec
    texts, kinds = [piece.piece for piece in proto.pieces], [piece.type for piece in proto.pieces]
    check_texts([*texts, trainer.bos_piece, trainer.eos_piece, trainer.pad_piece, trainer.unk_surface])
    check_ids([len(texts)])
    ids = {text: index for index, text in enumerate(texts)}
    if len(ids) < len(texts) or "" in ids or kinds.count(UNKNOWN) != 1:
        raise FormatError("The SentencePiece model has an empty or repeated piece, or not one unknown piece.")
    unk_id = kinds.index(UNKNOWN)
    byte_ids = [ids.get(f"<0x{byte:02X}>", unk_id) for byte in range(256)] if trainer.byte_fallback else []
    if sorted(byte_ids) != [index for index, kind in enumerate(kinds) if kind == BYTE]:
        raise FormatError("The SentencePiece model's byte pieces do not agree with byte_fallback.")
    model = _model(proto, texts, kinds, unk_id, byte_ids or None)
    return _with_own_steps(Spec(dict(enumerate(texts)), model, matches_special_tokens=False), proto)


def _with_own_steps(read: Spec, proto: Any) -> Spec:
    """With all that the model's settings and the types of its pieces imply."""
    trainer, texts, kinds = proto.trainer_spec, read.tokens, [piece.type for piece in proto.pieces]
    unk_id = kinds.index(UNKNOWN)
    control, user_defined = (
        {texts[index]: index for index, kind in enumerate(kinds) if kind == wanted}
        for wanted in (CONTROL, USER_DEFINED)
    )
    unmerged = user_defined if trainer.model_type in (BPE, CHAR) else {}
    names = {f"{role}_token": getattr(trainer, f"{role}_piece") for role in ("bos", "eos", "pad")}
    assert not isinstance(read.model, specs.WordPieceModel)
    return read.changed(
        normalizers=_normalizers(
            proto.normalizer_spec, tuple(user_defined), trainer.treat_whitespace_as_suffix
        ),
        added_tokens=(
            *(AddedToken(index, texts[index], special=True) for index in (unk_id, *control.values())),
            *(AddedToken(index, text, verbatim=True) for text, index in unmerged.items()),
        ),
        decoder=specs.PieceDecoder(
            frozenset(control.values()),
            read.model.byte_ids or [],
            unk_id,
            trainer.unk_surface,
            _strips(proto.normalizer_spec),
            _denormalizer(proto),
        ),
        roles=(
            ("unk_token", texts[unk_id]),
            *((role, text) for role, text in names.items() if text in control),
        ),
    )


def _with_pieces(model: specs.Model, new: Sequence[AddedToken]) -> specs.Model:
    """The model once these control and user-defined pieces follow its last."""
    if not isinstance(model, specs.SentencePieceBpeModel):
        vocab = {**model.vocab, **{token.content: token.id for token in new if not token.special}}
        if not isinstance(model, specs.UnigramModel):
            return replace(model, vocab=vocab)
        scores = [math.nan if token.special else _user_defined_score(token.content) for token in new]
        return replace(model, vocab=vocab, scores=[*model.scores, *scores])
    if (first := model.hidden_from) is None:
        return model

    def moved(index: int) -> int:
        """BPE never merges such pieces, but its hidden characters make way for them."""
        return index + len(new) * (index >= first)

    merges = np.array(model.merges, np.int64).reshape(-1, 4)
    merges[:, :2] += len(new) * (merges[:, :2] >= first)
    return replace(
        model,
        vocab={text: moved(index) for text, index in model.vocab.items()},
        merges=merges,
        hidden_from=moved(first),
        unused=[(index, moved(left), moved(right), size) for index, left, right, size in model.unused],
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
    escape = specs.Replace(Pattern(" ", "literal"), space)
    if not (charsmap or trims or dummy == "after"):
        return (specs.Prepend(" "), escape) if dummy else (escape,)
    first = specs.LongestCharsmap(charsmap, protected, dummy, trims)
    return first, specs.CollapseSpaces(space, dummy) if trims else escape


def _model(
    proto: Any, texts: list[str], kinds: list[int], unk_id: int, byte_ids: list[int] | None
) -> specs.Model:
    scores = [piece.score for piece in proto.pieces]
    if not all(map(math.isfinite, scores)):
        raise FormatError("The SentencePiece model has a score that is not a number.")

    def of_kind(*wanted: int) -> dict[str, int]:
        return {texts[index]: index for index, kind in enumerate(kinds) if kind in wanted}

    kind = proto.trainer_spec.model_type
    if kind == UNIGRAM:
        vocab, usable = of_kind(NORMAL, USER_DEFINED), [math.nan] * len(scores)
        for text, index in vocab.items():
            usable[index] = _user_defined_score(text) if kinds[index] == USER_DEFINED else scores[index]
        if not (normal := [scores[index] for index in of_kind(NORMAL).values()]):
            raise UnsupportedError("A Unigram model with no ordinary piece.")
        return specs.UnigramModel(vocab, usable, min(normal), unk_id, byte_ids, running_float32=True)
    if kind == WORD:
        vocab = of_kind(NORMAL, USER_DEFINED)
        return specs.WordLevelModel(vocab, texts[unk_id], unk_id, byte_ids, splits_at_word_marks=True)
    if kind == CHAR:
        return specs.SentencePieceBpeModel(of_kind(NORMAL), [], texts[unk_id], True, byte_ids, unk_id=unk_id)

    vocab, unused = of_kind(NORMAL, UNUSED), of_kind(UNUSED)
    order = {score: rank for rank, score in enumerate(sorted(set(scores), reverse=True))}
    ranks = {text: order[scores[index]] for text, index in vocab.items()}
    # A character need not be a piece to be part of one. Such characters get ids past the end.
    hidden = sorted(
        {char for text in vocab for char in text} - vocab.keys() | {t for t in unused if len(t) == 1}
    )
    symbols = vocab | {char: len(texts) + k for k, char in enumerate(hidden)}
    halves = ((text, _last_merge(text, ranks)) for text in unused if len(text) > 1)
    return specs.SentencePieceBpeModel(
        vocab=symbols,
        merges=merges_by_splitting(symbols, ranks),
        unk_token=texts[unk_id],
        fuse_unk=True,
        byte_ids=byte_ids,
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


def _user_defined_score(text: str) -> float:
    return float(np.float32(0.1 * (len(text.encode()) - 1)))
