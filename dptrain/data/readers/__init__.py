"""One reader for each format. Each makes a `Source`."""
