"""The `rwnn` command: arguments and printing only."""
