"""The fourth stage: build and run TensorRT engines. Nothing here imports TensorFlow or ONNX."""
