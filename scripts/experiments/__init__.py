"""The experiments of the Divs-PNAS paper.

`scripts/reproduce NAME` calls `run_experiment` of the module `NAME`, and docs/paper.md reports the results.
"""
