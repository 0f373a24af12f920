"""The arguments, noise and autograd of `sdeint`."""
