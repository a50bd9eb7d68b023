"""Making a run ready for its first step: how it starts, its first state, and its compiled models."""
