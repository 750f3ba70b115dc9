"""Write sparse and ragged tensors, CTC decoding and tf.repeat as masks, or as ops that `passes.lengths` can pad."""
