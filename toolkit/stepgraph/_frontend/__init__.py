"""Ways to get a program: from a PyTorch model, or from an ONNX file."""
