"""Reads Paddle's and Paddle-Lite's model files, without paddlepaddle."""
