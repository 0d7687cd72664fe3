"""Sums that the host takes straight from their tensors, in one loop nest."""
