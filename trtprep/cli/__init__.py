"""The `trtprep` command: one file for each subcommand."""
