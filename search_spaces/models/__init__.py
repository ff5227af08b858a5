"""A space of user-defined torch models. Only tracing a model imports torch."""
