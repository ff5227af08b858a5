"""Tests of `divnas_tune.core.curves`."""
