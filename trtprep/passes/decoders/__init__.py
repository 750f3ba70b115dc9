"""Loops that grow, as a decoder does when it appends a token at each step. They get a fixed buffer and a count."""
