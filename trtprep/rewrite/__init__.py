"""The second stage: one file for each rewrite, a driver that applies them, and their order in `stage`."""
