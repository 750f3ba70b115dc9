"""The third stage: lower what tf2onnx gets wrong, map ops, settle the layout, and stream the ONNX file."""
