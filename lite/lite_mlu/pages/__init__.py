"""All HTML: a page for each kind of result."""
