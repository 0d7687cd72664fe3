"""Takes float models to narrower formats, and shows what that costs."""
