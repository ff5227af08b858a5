"""The Optuna integration: a sampler backed by `Search`, and the export of a search as a study."""
