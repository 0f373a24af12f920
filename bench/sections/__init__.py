"""One file per section: its docstring is the heading, and `run(options)` prints its table."""
