"""Turn the FP32 ONNX file into an FP16 or INT8 one, and measure what that costs."""
