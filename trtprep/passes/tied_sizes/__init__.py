"""Find the open sizes of the inputs that the graph ties to each other, and give each size a name and its ranges."""
