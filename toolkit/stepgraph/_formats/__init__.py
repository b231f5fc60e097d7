"""Ways to write a program down: the program file, and ONNX."""
