"""The operators that a graph compiled for a CPU calls in place of Inductor's own code."""
