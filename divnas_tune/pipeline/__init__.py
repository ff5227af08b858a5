"""Runs a search or a training from its request to its output files, independently of the command line.

Each entry point takes a record from `requests` and sends its progress to a `reporting.Reporter`.
"""
