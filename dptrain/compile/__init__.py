"""Tracing a model once, compiling the trace and checking it against eager mode."""
