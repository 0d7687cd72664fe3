"""The kernel IR: axes, loops, named buffers and stages, but no addresses and no waits."""
