"""Runs a real transformers tokenizer's large calls on gputok, and leaves all else to it.

`api` has the public functions, and `subclass` the methods that are overridden. From there a call
goes to the tokenizer's `accelerator`. Its `tracker` takes a `snapshot` of the backend, and finds the
`mirror` (the gputok tokenizer) of that snapshot. The call then runs as `as_transformers`' calls do.

"The backend" is the `tokenizers.Tokenizer` inside, and "the original" is transformers' own code.
"""
