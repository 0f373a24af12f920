"""Turns a recorded step into a plan."""
