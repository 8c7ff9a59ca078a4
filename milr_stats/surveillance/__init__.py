"""Prevalence by stratum from pooled tests, without a regression."""
