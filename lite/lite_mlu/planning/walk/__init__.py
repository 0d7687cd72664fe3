"""One visit to each operator, which folds it, converts it or leaves it to the host."""
