"""Runs a step's Python without letting any of it take effect."""
