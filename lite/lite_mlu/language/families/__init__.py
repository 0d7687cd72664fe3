"""One file for each family, which puts the shared blocks together as its keys say."""
