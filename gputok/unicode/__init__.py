"""Frozen Unicode data. The host's `unicodedata` is never used: its version varies."""
