"""Tools for the tests and the benchmarks. They are no part of the installed package."""
