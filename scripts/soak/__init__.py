"""Trains for a long time while workers are killed, frozen, preempted and hung. `make soak`."""
