"""Tests of hypotheses, built on refitting."""
