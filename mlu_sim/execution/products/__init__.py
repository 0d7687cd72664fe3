"""The calls of `matmul` and `conv`, one by one or joined over a kernel's tiles."""
