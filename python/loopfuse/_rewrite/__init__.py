"""Finds loops: rewrites user functions so that each loop offers its steps for fusion."""
