"""From a network and the shapes of its inputs to the steps that run it."""
