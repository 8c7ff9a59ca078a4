"""From validated data and the caller's options to a fit."""
