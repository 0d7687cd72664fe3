"""One module for each family of operators. The registry imports all of them."""
