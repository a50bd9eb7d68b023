"""Finding and reading data, checking its frames, and drawing batches of them.

`search.py` finds the files, a reader makes a `Source` of each, a `System` checks the source's records into
`Frame`s, and a `Sampler` puts them in order.
"""
