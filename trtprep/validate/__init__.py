"""Check each stage against the user's own model, run by TensorFlow."""
