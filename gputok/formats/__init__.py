"""Reads each file format into a `Spec`. Nothing here imports torch."""
