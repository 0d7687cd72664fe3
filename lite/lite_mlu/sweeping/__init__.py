"""Estimates one model over a grid of chips, batches and precisions."""
