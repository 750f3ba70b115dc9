"""Write sparse and ragged tensors' own ops as ordinary ones, whose lengths `passes.lengths` can then pad."""
