"""Importers: Paddle's operators in terms of ONNX's, one module for each family."""
