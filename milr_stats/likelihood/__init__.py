"""The likelihood of bags: its rules, families, units and penalties, and their engine."""
