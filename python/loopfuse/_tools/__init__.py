"""Answers to "why is my loop slow?": explain, verify and profile."""
