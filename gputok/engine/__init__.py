"""Puts stages and a model together, and takes batches through them on a schedule."""
