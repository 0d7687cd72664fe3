"""The quantizers that a `precision` puts into a network."""
