import contextlib
import multiprocessing
import subprocess
import sys
import threading
from itertools import count

import pytest
import torch

from gputok import GputokError
from gputok.runtime.background import ahead, map_in_threads

# The hook is registered first, so it runs last: just before Python would kill a thread that still ran.
LEAVES_A_LOADER_RUNNING = """
import atexit, itertools, threading
atexit.register(lambda: print([t.name for t in threading.enumerate() if t.name.startswith("gputok-ahead")]))

import gputok

def after_main():
    threading.main_thread().join()
    print(list(gputok.runtime.background.map_in_threads(abs, [-1, -2, -3], 2)))

texts = itertools.repeat("Some text. " * 99)
batches = iter(gputok.PackedLoader(texts, gputok.Tokenizer.default("cpu"), 2, 8))
next(batches)
threading.Thread(target=after_main).start()
"""


def test_threads_can_work_after_main_and_have_stopped_by_the_exit():
    done = subprocess.run([sys.executable, "-c", LEAVES_A_LOADER_RUNNING], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[1, 2, 3]\n[]\n"), done.stderr


@pytest.mark.parametrize(
    "overlap", [lambda items: ahead(items, torch.device("cpu")), lambda items: map_in_threads(int, items, 2)]
)
def test_items_keep_their_order_and_few_are_drawn_early(overlap):
    with contextlib.closing(overlap(source := count())) as items:
        assert [next(items) for _ in range(50)] == list(range(50))
    assert next(source) <= 53


def test_inputs_are_worked_on_side_by_side_and_errors_come_in_order():
    meeting = threading.Barrier(3, timeout=60)

    def invert(number):
        meeting.wait()
        return 1 / number

    results = map_in_threads(invert, [2, 0, 4], 3)
    assert next(results) == 0.5
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_a_forked_child_gets_an_error_and_does_not_hang():
    def go_on():
        with pytest.raises(GputokError, match="before a fork"):
            list(items)

    with contextlib.closing(ahead(count(), torch.device("cpu"))) as items:
        next(items)
        child = multiprocessing.get_context("fork").Process(target=go_on, daemon=True)
        child.start()
        child.join(60)
        assert (child.exitcode, next(items)) == (0, 1)
