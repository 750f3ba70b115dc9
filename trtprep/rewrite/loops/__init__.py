"""Loops: proving that one is a map, and batching its body."""
