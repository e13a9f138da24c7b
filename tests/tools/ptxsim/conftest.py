import pytest

from tools import ptxsim


@pytest.fixture(autouse=True)
def _needs_compiler():
    if not ptxsim.has_compiler():
        pytest.skip("there is no C compiler to build ptxsim's core with")
