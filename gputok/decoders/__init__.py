"""From ids back to text.

steps, chains          what each decoder means, on token strings
tables, batches        rows of ids to a `Text`, with the kernels of `stages/decoding/`
incremental, machine   the same steps, for the streams of `stream`
decoder                what a tokenizer calls
"""
