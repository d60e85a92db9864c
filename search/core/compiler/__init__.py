"""What compiling a config tells, with no GPU."""
