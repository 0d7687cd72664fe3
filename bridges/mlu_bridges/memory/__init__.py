"""Where each tensor lies: its strides, its memory and its address."""
