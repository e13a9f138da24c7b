"""Checks of `gputok.accelerate` inside libraries that are too heavy to install for the tests."""
