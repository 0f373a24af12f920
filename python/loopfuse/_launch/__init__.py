"""Runs plans: gathers tensors, calls the core, and applies the results."""
