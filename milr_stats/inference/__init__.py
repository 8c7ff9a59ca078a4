"""From a fit to its numbers: intervals, tests, effects and checks."""
