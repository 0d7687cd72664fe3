"""From the tensors of a checkpoint to the constants of a network."""
