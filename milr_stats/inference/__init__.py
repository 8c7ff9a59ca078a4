"""Covariances, tests, intervals and checks: a file a task, built on refitting."""
