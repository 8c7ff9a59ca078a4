"""The statsmodels face: models, results and summaries."""
