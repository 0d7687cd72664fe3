"""Converts operators into an MLU graph, and that graph into a program for the simulator."""
