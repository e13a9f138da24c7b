import socket
import subprocess
import sys

import pytest
import torch

from gputok import PackedLoader
from tests.loader import training_script
from tests.loader.helpers import corpus_of


def torchrun(ranks, folder, steps):
    """What each rank saw at each step."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"
    command = sys.executable, "-m", "torch.distributed.run", *options, training_script.__file__
    subprocess.run([*command, folder, str(steps)], check=True, timeout=300)
    return [torch.load(folder / f"rank {rank} of {ranks}.pt") for rank in range(ranks)]


@pytest.mark.skipif(sys.platform != "linux", reason="the script names Linux's loopback interface")
@pytest.mark.slow
def test_two_ranks_stop_and_one_resumes_and_each_row_is_seen_once(tok, texts, tmp_path):
    corpus = corpus_of(texts, tok, tmp_path)
    tok.save_pretrained(tmp_path)
    first, second = torchrun(2, tmp_path, steps=13)
    (resumed,) = torchrun(1, tmp_path, steps=10**6)

    seen = [a + b for (a, _), (b, _) in zip(first, second, strict=True)] + [rows for rows, _ in resumed]
    unbroken = PackedLoader(corpus, tok, training_script.ROWS, training_script.SEQ_LEN, seed=0)
    assert seen == [batch.input_ids.tolist() for batch in unbroken]
    assert len({tuple(row) for rows in seen for row in rows}) == len(unbroken) * training_script.ROWS
    assert resumed[-1][1] < resumed[0][1] < first[0][1]
