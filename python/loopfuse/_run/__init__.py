"""Runs a plan's steps in the core, and applies their effects."""
