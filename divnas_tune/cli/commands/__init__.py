"""One module for each subcommand of `divnas`. Each defines `run_command`, which takes the parsed arguments."""
