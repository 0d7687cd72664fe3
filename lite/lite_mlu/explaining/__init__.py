"""Why a layer takes its cycles, and why two reports differ."""
