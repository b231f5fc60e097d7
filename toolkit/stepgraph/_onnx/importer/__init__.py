"""ONNX import: a table from ONNX operators to ATen ops, emitted straight into a Draft."""
