"""Tokenizes whole corpora into shards that a trainer maps into memory."""
