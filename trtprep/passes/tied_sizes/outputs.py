"""Say the open sizes of a model's outputs in terms of its inputs' named sizes."""

from __future__ import annotations

from trtprep.graph.model import Model
from trtprep.options.named_sizes import Axis
from trtprep.options.shapes import Sum
from trtprep.passes.branches.facts import SizeFacts


def output_sizes(model: Model) -> dict[Axis, Sum]:
    """Return the axes that can be proved to be such a sum."""
    facts, found = SizeFacts(model), {}
    for name, value in model.outputs.items():
        if facts.named and value.shape and None in value.shape:
            for position, size in enumerate(facts.sizes(value)):
                if total := size.as_sum(facts.named):
                    found[Axis(name, position)] = total
    return found
