"""Trains a BPE vocabulary: counts the distinct pieces of a corpus, then merges their commonest pairs."""
