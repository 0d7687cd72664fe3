"""Models that PyTorch traces: modules, exported programs, and folders of transformers."""
