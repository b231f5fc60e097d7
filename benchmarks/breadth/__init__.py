"""How many architectures of other libraries train, with eager's gradients, and what fuses in each.

python -m benchmarks.breadth [NAME ...] [--backend compiled] [--out build/breadth]
"""
