"""The search algorithm. No module here imports Ray, and only `surrogates.neural` imports torch."""
