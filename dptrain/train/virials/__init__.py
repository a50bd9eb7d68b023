"""Comparing the virials of training data with those that its forces imply."""
