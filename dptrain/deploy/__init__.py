"""Using a trained model: freezing, prediction and error reports."""
