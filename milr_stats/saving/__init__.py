"""The saved format, and the upgrades from earlier ones."""
