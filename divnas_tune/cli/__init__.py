"""The `divnas` command, which parses arguments, calls `divnas_tune.pipeline` and prints the results."""
