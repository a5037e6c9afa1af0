"""What every estimator shares: input, parameters, devices, memory and progress."""
