"""The training run: set-up, loss, schedule, loop, checkpoints and logs."""
