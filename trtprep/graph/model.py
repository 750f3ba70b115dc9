"""A graph together with the names and sizes that users know it by."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from trtprep.graph.ir import Graph, Node, Value
from trtprep.graph.names import Namer
from trtprep.graph.order import operands, postorder
from trtprep.graph.weights import Weights
from trtprep.options.frames import ImageInput
from trtprep.options.named_sizes import Axis, NamedSizes
from trtprep.options.shapes import Dimensions, Range, Sum


@dataclass
class Model:
    graph: Graph
    output_names: list[str]
    ranges: dict[str, Dimensions]  # for each input of known rank, covering all profiles
    constants: dict[str, Weights] = field(default_factory=dict)  # inputs whose value the bundle stores
    states: dict[str, str] = field(default_factory=dict)  # those of them that an output feeds on the next call
    sizes: NamedSizes = field(default_factory=NamedSizes)  # the ties between open axes, and the profiles
    images: dict[str, ImageInput] = field(default_factory=dict)  # inputs that are fed from a camera

    @property
    def inputs(self) -> dict[str, Value]:
        return {value.node.name: value for value in self.graph.params}

    @property
    def outputs(self) -> dict[str, Value]:
        return dict(zip(self.output_names, self.graph.results, strict=True))

    def set_sizes(self, sizes: NamedSizes) -> None:
        """Take these sizes, and the ranges that follow from them. The caller must infer the shapes again."""
        covered, ranges = sizes.ranges, {name: list(each) for name, each in self.ranges.items()}
        for (name, position), total in sizes.axes.items():
            if name in ranges:
                ranges[name][position] = total.range_in(covered)
        self.ranges = {name: tuple(each) for name, each in ranges.items()}
        self.sizes = sizes.without_fixed()

    def open_sizes(self, guess: int | None = None) -> NamedSizes:
        """Return the sizes of all open axes, with a name of its own for any that `sizes` does not know.

        An axis without a range is left out, unless there is a `guess` at the sizes that make it up.
        """
        axes: dict[Axis, Sum] = {}
        profiles = [dict(profile) for profile in self.sizes.profiles]
        for name in self.inputs:
            for position, sizes in enumerate(self.ranges.get(name, ())):
                axis = Axis(name, position)
                stand_in = sizes or (guess and Range.of(guess))
                if stand_in and (sizes is None or sizes.fixed is None):
                    axes[axis] = self.sizes.axes.get(axis, Sum((axis.own_name,)))
                    profiles = [dict.fromkeys(axes[axis].names, stand_in) | profile for profile in profiles]
        used = dict.fromkeys(name for total in axes.values() for name in total.names)
        return NamedSizes(axes, tuple({name: profile[name] for name in used} for profile in profiles))

    def profiles(self) -> list[Model]:
        """Return the model for each optimisation profile: the same graph, with that profile's ranges."""
        if len(self.sizes.profiles) == 1:
            return [self]
        views = [dataclasses.replace(self) for _ in self.sizes.profiles]
        for view, profile in zip(views, self.sizes.profiles):
            view.set_sizes(NamedSizes(self.sizes.axes, (profile,)))
        return views

    def add_stored_input(self, name: str, weights: Weights) -> Value:
        """Add an input whose value the bundle stores. Its name is made unique, and safe for a file."""
        name = Namer([*self.inputs, *self.outputs]).claim(re.sub(r"\W", "_", name))
        self.constants[name] = weights
        self.ranges[name] = tuple(Range.of(size) for size in weights.shape)
        return self.graph.add_param(name, weights.dtype, weights.shape)

    def values(self) -> list[Value]:
        """Return the inputs and every node's outputs, with those in regions. A copy lists its own in the same order."""
        return [*self.graph.params, *(value for node in self.graph.walk() for value in node.outputs)]

    def loops(self) -> list[Node]:
        return [node for node in self.graph.walk() if node.op == "While"]

    def plugins(self) -> list[Node]:
        return [node for node in self.graph.members if node.op == "Plugin"]

    def is_half(self) -> bool:
        """Does the model itself compute in 16 bits?"""
        return any(value.is_float and "16" in value.dtype for node in self.graph.walk() for value in node.outputs)

    def count_nodes(self) -> int:
        """Count the nodes, with those in regions and without the constants."""
        return sum(1 for node in self.graph.walk() if node.op != "Const")

    def copy(self, also_return: Sequence[Value] = ()) -> Model:
        """Copy the structure, with `also_return` as further outputs. Weights can't change, and so are shared."""
        graph = Graph()
        copies: dict[Value, Value] = {}
        copy_graph(self.graph, graph, copies)
        graph.results = [*graph.results, *(copies[value] for value in also_return)]
        namer = Namer([*self.inputs, *self.outputs])
        names = [*self.output_names, *(namer.claim(value.name) for value in also_return)]
        return Model(graph, names, dict(self.ranges), dict(self.constants), dict(self.states), self.sizes, self.images)


def copy_graph(old: Graph, new: Graph, copies: dict[Value, Value]) -> None:
    """Fill `new` like `old`. Values from outside are looked up in `copies`, or else used as they are."""
    for param in old.params:
        copies[param] = new.add_param(param.node.name, param.dtype, param.shape)

    def producers(node: Node) -> list[Node]:
        return [value.node for value in operands(node) if value.node in old.members]

    # A rewrite may copy a region that it has just added nodes to, and those are not yet in running order.
    for node in postorder(old.members, producers) if old.owner else old.members:
        twin = new.add_copy(node, [copies.get(value, value) for value in node.inputs])
        twin.origin = node.origin
        for name, region in node.regions.items():
            copy_graph(region, twin.add_region(name), copies)
        for value in node.outputs:
            clone = Value(twin, value.index, value.dtype, value.shape)
            clone.known = value.known
            clone.is_empty_list = value.is_empty_list
            clone.source = value.source
            clone.is_replacement = value.is_replacement
            clone.stands_for = value.stands_for
            twin.outputs.append(clone)
            copies[value] = clone
    new.results = [copies.get(value, value) for value in old.results]
