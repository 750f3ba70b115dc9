"""What is done with a stored bundle: build, run, verify, time and hand over. Nothing here needs TensorFlow or ONNX."""
