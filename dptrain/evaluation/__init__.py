"""Measuring the errors of a model on labelled data, and drawing them with matplotlib."""
