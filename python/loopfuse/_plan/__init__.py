"""A plan: the frozen data that capture makes of a step, and that running takes."""
