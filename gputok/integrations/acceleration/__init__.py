"""Runs a real transformers tokenizer's large calls on gputok, and leaves all else to it.

`api` has the public functions, and `subclass` the methods that are overridden. From there a call
goes to the tokenizer's `accelerator`, which reads it as a `call`, takes a `snapshot` of the backend,
finds the `mirror` (the gputok tokenizer) of that snapshot, and builds the `results`.
`short_calls` and `decoding` take the place of `results` for little text, and for ids.

"The backend" is the `tokenizers.Tokenizer` inside, and "the original" is transformers' own code.
"""
