"""Feature propagation: the diffusion step, run to convergence or for a fixed number of steps."""
