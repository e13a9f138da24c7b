import multiprocessing
import os
import sys
import threading

import pytest

from gputok.compile import pipeline
from tests import trained
from tests.processes import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")

_POOL = """
import multiprocessing, sys, types, torch
from gputok.runtime import forks, threads
from tests import texts, trained

if sys.argv[1] == "old":
    forks._gnu_openmp = lambda: types.SimpleNamespace(GOMP_barrier=None)
torch.set_num_threads(2)
tok, rows = trained.load("bert"), texts.sentences(2000)

def work(_):
    batches = [
        tok(rows, rows),
        tok(rows, return_offsets_mapping=True, return_position_ids=True, return_labels=True),
        tok(rows, max_length=16, return_overflowing_tokens=True, return_special_tokens_mask=True),
        tok([row.split() for row in rows], is_split_into_words=True, return_word_ids=True),
        tok.pack(rows),
    ]
    sums = [int(torch.as_tensor(value).sum()) for batch in batches for value in batch.values()]
    return sums, tok.batch_decode(batches[0].input_ids), threads.count()

expected = work(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map_async(work, range(2)).get(200) == [expected] * 2
    print(pool.apply(torch.get_num_threads), hasattr(forks._gnu_openmp(), "omp_pause_resource_all"))
assert work(0) == expected and torch.get_num_threads() == 2
"""


def test_large_calls_after_a_fork():
    assert run_python(_POOL, "as it is") in ("2 True", "1 False")


@pytest.mark.slow
def test_an_openmp_that_cannot_pause_costs_the_child_only_torchs_threads():
    assert run_python(_POOL, "old") == "1 False"


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_fork_while_another_thread_builds_a_table(monkeypatch):
    tok, parent, find_cuts = trained.load("gpt2"), os.getpid(), pipeline.find_cuts
    started, may_finish = threading.Event(), threading.Event()

    def stall_in_the_parent(*arguments):
        if os.getpid() == parent:
            started.set()
            may_finish.wait()
        return find_cuts(*arguments)

    def build():
        return tok._encoder.backend.pipeline.cuts

    monkeypatch.setattr(pipeline, "find_cuts", stall_in_the_parent)
    threading.Thread(target=build).start()
    started.wait()
    child = multiprocessing.get_context("fork").Process(target=build, daemon=True)
    child.start()
    may_finish.set()
    child.join(200)
    assert child.exitcode == 0
