"""Lowers a program to standard ONNX operators, for `sg.to_onnx` and the onnxruntime back end."""
