"""The graph that every stage works on. It depends on NumPy alone."""
