"""Kills and freezes real workers at random moments of a real training run. `make chaos`."""
