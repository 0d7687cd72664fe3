"""Users' arrays, images and files as a model's inputs."""
