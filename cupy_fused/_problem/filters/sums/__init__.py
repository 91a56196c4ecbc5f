"""The ways in which NumPy takes a filter's sums. They know nothing of borders but zeros."""
