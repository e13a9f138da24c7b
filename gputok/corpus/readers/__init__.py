"""A module for each family of files. Each has two functions.

`check(file, options)` raises if the start of the file shows that it cannot be read so.
`read(part, options)` yields a `Job` for each block of the part.
"""
