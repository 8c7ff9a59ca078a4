"""What a fit implies on average: effects, curves and prevalences."""
