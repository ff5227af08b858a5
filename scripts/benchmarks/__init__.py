"""Benchmarks that measure divnas-tune and its baselines in the same run.

`scripts/benchmark NAME` calls `main` of the module `NAME`, and docs/benchmarks.md describes each method.
"""
