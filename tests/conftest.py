import os
from pathlib import Path

import pytest

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Spinning threads crawl beside other tests.

import torch

from tests.texts import EFFORT

os.environ["GPUTOK_REQUIRE_CUDA"] = "1"  # Falling back to the CPU is a failure here.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

# With this, the tests that take a "cuda" back end run on `fake_cuda`.
_FAKES_CUDA = bool(os.environ.get("GPUTOK_TEST_FAKE_CUDA")) and not torch.cuda.is_available()
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
CUDA = pytest.param("cuda", marks=[pytest.mark.cuda, *([] if _FAKES_CUDA else [needs_cuda])])


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not EFFORT:
        pytest.skip("it is slow: set GPUTOK_TEST_EFFORT=1, as CI does")


@pytest.fixture
def fake_gpu():
    """Until the test ends, torch has a `cuda:0` whose kernels run in the simulator."""
    from tests.fake_cuda import fake_cuda
    from tools import ptxsim

    if torch.cuda.is_available() or not ptxsim.has_compiler():
        pytest.skip("faking a GPU needs a C compiler, and no real GPU")
    with fake_cuda() as gpu:
        yield gpu


@pytest.fixture(autouse=_FAKES_CUDA)
def _fake_gpu_if_marked(request):
    if request.node.get_closest_marker("cuda"):
        request.getfixturevalue("fake_gpu")


@pytest.fixture(params=["cpu", "simulated", CUDA])
def backend(request):
    """The CPU back end, the CUDA back end's PTX in the simulator, and a real GPU."""
    return request.param


@pytest.fixture(scope="session")
def data():
    if not (folder := os.environ.get("GPUTOK_TEST_DATA")):
        pytest.skip("GPUTOK_TEST_DATA does not name the folder of real tokenizers and corpora")
    return Path(folder)


@pytest.fixture(scope="session")
def hub():
    if not os.environ.get("GPUTOK_TEST_HUB"):
        pytest.skip("GPUTOK_TEST_HUB is not set, and this test downloads from the Hugging Face Hub")
