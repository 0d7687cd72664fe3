"""How one kernel is cut into tiles and dealt to the cores."""
