"""Spreads a graph over several cards."""
