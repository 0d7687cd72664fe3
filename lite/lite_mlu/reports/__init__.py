"""What a run or an estimate says about cycles, and the forms in which it is shown."""
