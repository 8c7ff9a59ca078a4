"""Summaries and tables, and their exports."""
