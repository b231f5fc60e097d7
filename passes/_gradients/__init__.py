"""What happens to gradients between the backward and the update."""
