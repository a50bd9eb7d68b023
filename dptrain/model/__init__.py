"""Packed graph in, energy per atom out."""
