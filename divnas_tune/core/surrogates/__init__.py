"""Surrogate models that predict a candidate's score, cost and feasibility."""
