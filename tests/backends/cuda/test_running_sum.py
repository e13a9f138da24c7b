"""sentencepiece's running sum, followed by the lanes of a warp."""

import pytest

from gputok import Tokenizer
from tests import trained
from tests.helpers import assert_like_sentencepiece, events, on
from tests.texts import odd_texts, sentences


def tied(scale):
    """A model whose paths often tie, so that rounding decides."""
    proto = trained.proto_of(trained.source("spm unigram"))
    for piece in proto.pieces:
        piece.score = round(piece.score) * scale
    reference = trained.sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    return Tokenizer.from_sentencepiece(proto, "cpu"), reference


@pytest.mark.parametrize("scale", [1.1, 37.3])  # The larger is re-centred every few hundred tokens.
def test_texts_of_many_lengths_side_by_side(backend, scale):
    tok, reference = tied(scale)
    texts = [
        " ".join(sentences(count, count) + odd_texts(count // 4, count)) for count in (1, 0, 2, 9, 60, 1)
    ]
    assert_like_sentencepiece(on(backend, tok), reference, texts + sentences(30))


def test_the_lanes_of_a_warp_share_a_long_text():
    tok, reference = tied(1.1)
    tok, texts = on("simulated", tok, check_races=False), [" ".join(sentences(200))]
    assert tok.encode_batch(texts, add_special_tokens=False).tolist() == reference.encode(texts)
    (counters,) = (event.result.counters for event in events(tok) if event.name == "follow_sums")
    assert counters.lane_efficiency > 4 / 32
