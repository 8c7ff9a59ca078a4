"""Intervals and their p-values: one policy, and the methods that it chooses among."""
