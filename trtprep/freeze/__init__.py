"""The first stage: any source format into one graph, with calls inlined and variables bound."""
