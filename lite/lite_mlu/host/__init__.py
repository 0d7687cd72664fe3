"""Runs single operators on the host: what the chip refuses, and what is folded at build time."""
