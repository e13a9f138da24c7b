import logging

import pytest


@pytest.fixture
def logged(caplog):
    """A function that gives the warnings that gputok has logged in this test."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "gputok" and record.levelno >= logging.WARNING
    ]
