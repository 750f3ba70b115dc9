"""The fourth stage: build a TensorRT engine. Nothing here imports TensorFlow or ONNX."""
