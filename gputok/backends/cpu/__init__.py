"""The CPU back end: a thread takes a chunk of text through every stage in one native call."""
