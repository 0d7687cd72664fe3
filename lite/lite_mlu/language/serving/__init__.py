"""A queue of requests above a decoder's compiled steps."""
