"""Ways to climb a likelihood that is not concave."""
