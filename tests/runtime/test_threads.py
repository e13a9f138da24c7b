import threading
import weakref

import pytest

from gputok.runtime import threads
from tests.processes import run_python


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(threads, "count", lambda: 3)


def test_each_item_is_done_once_on_as_many_threads_as_allowed():
    meeting, done = threading.Barrier(3, timeout=100), []

    def work(item):
        if item < 3:
            meeting.wait()
        done.append((item, threading.get_ident()))

    threads.for_each(500, work)
    assert sorted(item for item, _ in done) == list(range(500))
    assert len({thread for _, thread in done}) == 3


def test_a_helpers_error_reaches_the_caller():
    meeting, caller = threading.Barrier(2, timeout=100), threading.get_ident()

    def work(item):
        meeting.wait()
        if threading.get_ident() != caller:
            raise KeyError("from a helper")

    with pytest.raises(KeyError, match="from a helper"):
        threads.for_each(2, work)


def test_helpers_keep_nothing_of_the_callers():
    def work(item): ...

    threads.for_each(100, work)
    left = weakref.ref(work)
    del work
    assert left() is None


def test_calls_within_calls():
    done = []
    threads.for_each(20, lambda outer: threads.for_each(20, lambda inner: done.append(20 * outer + inner)))
    assert sorted(done) == list(range(400))


def test_the_caller_works_alone_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threads, "_pool", threads._Pool())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    done = []
    threads.for_each(5, done.append)
    assert done == list(range(5))


_LATE = """
import threading, torch, gputok

def serve():
    threading.main_thread().join()
    torch.set_num_threads(2)
    tok = gputok.Tokenizer.default("cpu")
    print(tok.encode_batch(["A late call."] * 20_000).tolist() == [tok.encode("A late call.")] * 20_000)

threading.Thread(target=serve).start()
"""


def test_a_call_after_the_main_thread_has_returned():
    assert run_python(_LATE) == "True"
