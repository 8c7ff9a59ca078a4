"""Whether a fit suits its data, and how well it predicts."""
