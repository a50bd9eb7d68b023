"""One reader for each format of data. Each makes a `Source`."""
