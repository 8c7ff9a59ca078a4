"""From users' frames, arrays and formulas to validated samples."""
