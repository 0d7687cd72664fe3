"""Language models: from a Hugging Face folder to a network, and text generation."""
