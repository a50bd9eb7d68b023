"""Readers that yield frames, and the sampling of batches."""
