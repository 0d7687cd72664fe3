"""The readable definition of the instructions: a plain machine for values, and a plain clock.

Both take one small step at a time, and are slow. The fast paths are tested against them.
"""
