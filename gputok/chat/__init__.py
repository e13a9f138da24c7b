"""Conversations to text, and that text to ids and labels."""
