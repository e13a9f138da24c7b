"""Conversations to text, and that text to a batch."""
