"""The ops of the update: on gradients, on flat buffers, and the optimizers."""
