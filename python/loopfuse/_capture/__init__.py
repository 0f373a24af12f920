"""Records one step of a loop without side effects, and turns it into a plan."""
