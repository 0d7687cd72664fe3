"""Text generation: a prompt, and then one token at a time."""
