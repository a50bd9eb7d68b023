"""`dptrain probe`: trying a model where molecular dynamics will take it, beyond the frames of a test set."""
