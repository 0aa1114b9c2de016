"""The client's half of checkpoints: requests to the workers, their settings and their metrics."""
