"""Threads read and write the same caches, with no lock."""

import random
from concurrent.futures import ThreadPoolExecutor

from gputok.backends.cpu import long_pieces
from gputok.backends.cpu.misses import Caches
from gputok.compile.schedule import Mode
from gputok.models.piece_table import new_piece_table
from tests import trained
from tests.helpers import assert_rows


def test_threads_that_fight_over_a_few_entries_get_the_right_ids():
    tok, reference = trained.load("gpt2"), trained.reference("gpt2")
    backend, rng = tok._encoder.backend, random.Random(0)
    caches = Caches(new_piece_table(2), long_pieces.new_long_pieces())
    backend._caches[id(backend.schedule(Mode()).pieces)] = caches
    words = [" the", " of", " and", " there", " café", " 世界", " first"]
    batches = [["".join(rng.choices(words, k=2000)) for _ in range(40)] for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(tok.encode_batch, batches * 50))
    for k, texts in enumerate(batches):
        assert_rows(texts, results[k].tolist(), [e.ids for e in reference.encode_batch_fast(texts)])
        assert all(result.ids.equal(results[k].ids) for result in results[k::4])
    assert caches.short.entries.any()
