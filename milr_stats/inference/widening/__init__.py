"""Draws from the integrated likelihood, which widen intervals where the likelihood is rough."""
