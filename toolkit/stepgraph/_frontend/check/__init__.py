"""Holds an exported program against the model, by running both on real tensors.

They run on the model's device and on the model's own weights, and only small sketches of their
results are kept. Most programs give the model's very bits. Where one does not, a closer look tells
rounding from a fault: both sides get the same draws and break ties alike, and runs with added
rounding errors show how far apart two right answers can lie.
"""
