"""A compiled trainer of Deep Potential models."""
