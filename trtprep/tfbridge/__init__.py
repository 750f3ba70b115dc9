"""What TensorFlow knows about single ops (attributes, shapes, values), and the way back to a GraphDef."""
