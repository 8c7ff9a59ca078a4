"""Validated input: bag ids, labels, formulas and per-bag reductions."""
