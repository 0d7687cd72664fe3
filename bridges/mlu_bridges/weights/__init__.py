"""Weights in fewer bits: how they are rounded, moved about and packed."""
