"""Records one call of a PyTorch model, on tensors without data, as a functional graph.

torch.export traces a model twice and forgets what a training step needs: gradient modes, custom
backwards, checkpoint regions. So the model runs under a dispatch mode of our own, which sees the
same high-level ATen ops, and everything around them, in one pass.
"""
