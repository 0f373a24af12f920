"""Reads the user's code: where it comes from, its text and its names."""
