"""From a bag's pooled predictor to the likelihood of its outcome, a file for each family."""
