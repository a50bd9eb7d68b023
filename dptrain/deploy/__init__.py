"""Using a trained model: freezing it, predicting with it, and comparing several."""
