"""Ordinary differential equations, with the interface of torchdiffeq."""
