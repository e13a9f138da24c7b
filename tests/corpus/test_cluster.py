"""A real cluster of two nodes. Ray can probe cloud metadata addresses, so it never gets a network."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.corpus.helpers import CLEAN, contents, written
from tests.corpus.test_run import command, wait_for

pytestmark = [
    pytest.mark.ray,
    pytest.mark.skipif(
        not os.environ.get("GPUTOK_TEST_RAY") or [name for _, name in socket.if_nameindex()] != ["lo"],
        reason="Ray starts only with GPUTOK_TEST_RAY=1, in a network namespace with loopback alone",
    ),
]


@pytest.fixture(scope="module")
def address():
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    cluster.wait_for_nodes()
    yield cluster.address
    cluster.shutdown()


def actors():
    """The actors of this namespace's cluster."""
    found, namespace = [], os.readlink("/proc/self/ns/net")
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cmdline").read_bytes().startswith(b"ray::_Actor") and os.readlink(
                process / "ns/net"
            ) == namespace:
                found.append(int(process.name))
        except OSError:
            continue
    return found


def test_a_cluster_gives_the_same_bytes_even_if_its_workers_are_killed(address, tmp_path):
    path = written(tmp_path / "a.jsonl", CLEAN * 1500)
    subprocess.run(command(path, tmp_path / "local"), check=True)
    with subprocess.Popen(command(path, tmp_path / "ray", "--ray", address)) as process:
        wait_for(lambda: (tmp_path / "ray/shard-0000002.idx").exists() or process.poll() is not None)
        wait_for(lambda: len(actors()) == 2 or process.poll() is not None)  # One may be slower to start.
        workers = actors()
        assert len(workers) == 2
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
    assert process.returncode == 0
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")


def test_a_bad_record_on_a_worker_is_named(address, tmp_path):
    path = written(tmp_path / "a.jsonl", b'{"text": "a"}\n{"text": null}\n')
    done = subprocess.run(command(path, tmp_path / "out", "--ray", address), capture_output=True, text=True)
    assert (done.returncode, "a.jsonl, line 2" in done.stderr) == (2, True)
