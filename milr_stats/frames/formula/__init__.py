"""Formulas: parsed by patsy, learnt from the data, and kept as plain data."""
