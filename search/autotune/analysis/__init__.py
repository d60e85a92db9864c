"""What a kernel's code says before it runs: its arguments' roles, its races and its tiles."""
