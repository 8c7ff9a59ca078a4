"""What may be added to the likelihood, a file for each."""
