"""Training: the loop in `trainer.py`, which is the place to start reading, and all that it uses."""
