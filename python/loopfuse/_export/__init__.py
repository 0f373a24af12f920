"""Keeps a loop a loop under `torch.export`."""
