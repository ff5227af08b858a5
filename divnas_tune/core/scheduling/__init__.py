"""Scheduling: the rung and the level of the next job, given the budget, the trial limit and the deadline."""
