"""The likelihood, summed over blocks of whole bags."""
