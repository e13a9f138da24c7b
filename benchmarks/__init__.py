"""Measures gputok beside its peers: `python -m benchmarks --help`."""
