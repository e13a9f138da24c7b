"""From ids back to text.

decoder                          what a tokenizer calls
steps, chains, standalone        what each decoder means, on token strings
id_rows, tables, batches         rows of ids to a `Text`, with the kernels of `stages/decoding/`
stopping, alignment              stop strings and groups of tokens, with those kernels too
strings, incremental, machine    ids a few at a time, for the streams of `stream`
"""
