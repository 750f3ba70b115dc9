"""Take the layers that the chosen outputs don't need out of an architecture, so that they are never loaded."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any, NamedTuple

from trtprep.options.table import Options
from trtprep.sources.keras_file.config import Entry, is_functional, layers_in, layers_of, name_of
from trtprep.sources.keras_file.wiring import Call, Link, Wiring


class Pruned(NamedTuple):
    config: Entry
    outputs: list[str]  # the names in --output that are now outputs of the model itself
    notices: list[str]


def prune(config: Entry, is_keras_3: bool, options: Options) -> Pruned:
    """Return a pruned copy. A nested model stays whole if any of its results is needed."""
    config = copy.deepcopy(config)
    for nested in list(layers_in(config))[1:]:
        if is_functional(nested):
            Wiring(nested, is_keras_3)  # for its mending
    if is_functional(config):
        return _prune_functional(config, Wiring(config, is_keras_3), options)
    layers = layers_of(config)
    names = [name_of(entry) for entry in layers]
    outputs = [_meant(typed, names, options) for typed in options.outputs]
    if config["class_name"] != "Sequential" or not outputs or None in outputs:
        return Pruned(config, [], [])
    cuts = [_meant(typed, names, options) for typed in [*options.inputs, *options.bindings]]
    last = max(position for position, name in enumerate(names) if name in [*outputs, *cuts])
    del layers[last + 1 :]
    return Pruned(config, [names[last]], [])


def _meant(typed: str, names: Collection[str], options: Options) -> str | None:
    """Return the one of `names` that a flag means. It may use the name that --rename gives."""
    candidates = [*options.source_names(typed), typed.removesuffix(":0")]
    return next((name for name in candidates if name in names), None)


def _prune_functional(config: Entry, wiring: Wiring, options: Options) -> Pruned:
    chosen = _chosen_outputs(wiring, options)
    outputs = list(chosen.values()) or wiring.outputs
    named = [_meant(typed, wiring.layers, options) for typed in [*options.inputs, *options.bindings]]
    needed = wiring.needed_for(map(wiring.output_source, outputs))
    # Another flag may name a layer that no chosen output needs. Keras keeps only what leads to an output.
    idle = [name for name in named if name and not any(call.layer == name for call in needed)]
    if chosen:
        chosen |= {name: wiring.first_result(name) for name in idle}
        outputs = list(chosen.values())
    needed |= wiring.needed_for(Call(name, 0) for name in idle)
    read = {link[0] for link in wiring.inner_links}
    if not chosen:  # an input that nothing reads is still part of the model's interface
        needed |= {Call(link[0], 0) for link in wiring.inputs if link[0] not in read}

    kept = {call.layer for call in needed}
    _keep_only(needed, outputs, wiring)
    settings = wiring.settings
    if chosen:
        # In a list, Keras names each output after its layer.
        is_named_by_layer = all(name == link[0] for name, link in chosen.items())
        settings["output_layers"] = outputs if is_named_by_layer else chosen
    dropped = [link[0] for link in wiring.inputs if link[0] not in kept]
    if dropped:
        settings["input_layers"] = _inputs_among(kept, wiring)
        config.pop("build_config", None)  # which has a shape for each of the earlier inputs
    notices = [f"The input '{name}' is left out, since only a loss or a metric reads it." for name in dropped]
    return Pruned(config, list(chosen), [] if chosen else notices)


def _chosen_outputs(wiring: Wiring, options: Options) -> dict[str, Link]:
    """Return the link for each name in --output, or nothing if one of them is not a layer or an output's key."""
    available = {name: wiring.first_result(name) for name in wiring.layers}
    available |= {link[0]: link for link in reversed(wiring.outputs)}
    for name, _, index, *_ in [*wiring.inner_links, *wiring.outputs]:
        if index:  # as in a graph, NAME:1 is a layer's second result
            available[f"{name}:{index}"] = [*wiring.first_result(name)[:2], index]
    declared = wiring.settings["output_layers"]
    if isinstance(declared, dict):
        available |= {key: link for key, link in declared.items() if link in wiring.outputs}
    chosen = {}
    for typed in options.outputs:
        name = _meant(typed, available, options)
        if name is None:
            return {}
        chosen[name] = list(available[name])
    return chosen


def _keep_only(needed: set[Call], outputs: list[Link], wiring: Wiring) -> None:
    """Remove the other calls, and the layers that are left with none. The links are renumbered to match."""
    sources = [(link, wiring.source(link)) for link in wiring.inner_links]
    sources += [(link, wiring.output_source(link)) for link in outputs]
    for link, (name, position) in sources:
        link[1] -= sum(Call(name, earlier) not in needed for earlier in range(position))
    for name, entry in wiring.layers.items():
        nodes = enumerate(wiring.nodes(name))
        entry["inbound_nodes"] = [node for position, node in nodes if Call(name, position) in needed]
    kept = {call.layer for call in needed}
    wiring.settings["layers"] = [entry for name, entry in wiring.layers.items() if name in kept]


def _inputs_among(kept: set[str], wiring: Wiring) -> Any:
    declared = wiring.settings["input_layers"]
    if isinstance(declared, dict) and all(link in wiring.inputs for link in declared.values()):
        return {key: link for key, link in declared.items() if link[0] in kept}
    return [link for link in wiring.inputs if link[0] in kept]
