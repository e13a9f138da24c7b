"""A module for each family of files. Each has two functions.

`checked(file, options)` raises if the start of the file shows that it cannot be read so. It returns the
file, with anything that it learnt.
`read(part, options)` yields a `Job` for each block of the part.
"""
