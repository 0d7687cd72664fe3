"""A decoder's step for any length of its cache up to a capacity, where its graph allows that."""
