"""What the solvers of ordinary and of stochastic equations share."""
