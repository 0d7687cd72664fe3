"""Which kernels a graph becomes: their axes, tensors and stages."""
