"""Learning curves: their storage, what they predict, and the rules that stop a training early."""
