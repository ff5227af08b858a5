"""Acquisition functions and Pareto fronts."""
