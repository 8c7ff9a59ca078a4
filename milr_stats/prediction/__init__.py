"""Predictions for bags and instances, with their intervals."""
