"""ONNX: import, export and the onnxruntime back end."""
