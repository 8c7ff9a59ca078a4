"""Choosing among fits: folds, penalty paths, stability and scores."""
