"""Neighbour lists and padding: all that has a data-dependent size."""
