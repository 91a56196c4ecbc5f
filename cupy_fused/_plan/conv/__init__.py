"""Plans of convolutions: passes, the four kernels, and the cost model that picks among them."""
