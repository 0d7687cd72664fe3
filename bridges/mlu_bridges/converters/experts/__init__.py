"""Products in which each row meets the weights of its own expert."""
