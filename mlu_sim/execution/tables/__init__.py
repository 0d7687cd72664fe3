"""Tables of native calls, and the host's memory that they address."""
