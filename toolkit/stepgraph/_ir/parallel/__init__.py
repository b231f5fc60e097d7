"""Several ranks: their mesh, where tensors lie on it, and what passes between them."""
