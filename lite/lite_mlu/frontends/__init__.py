"""Reads and writes the files of models, options and scales."""
