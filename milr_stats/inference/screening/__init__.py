"""Testing many features, one at a time, in their means and in both tails."""
