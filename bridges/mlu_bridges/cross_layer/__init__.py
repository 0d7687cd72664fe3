"""What spans kernels: groups that run in chunks, staged panels and prefetched weights."""
