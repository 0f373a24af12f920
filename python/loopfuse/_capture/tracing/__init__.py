"""What a step is recorded into: its ATen calls, and what it reads and writes around it."""
