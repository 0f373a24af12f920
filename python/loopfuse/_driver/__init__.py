"""Takes each loop through its steps, and decides when to record, fuse or give up."""
