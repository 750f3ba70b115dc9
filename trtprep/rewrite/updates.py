"""Drop writes to variables: moving averages, counters and the like."""

from __future__ import annotations

from trtprep.errors import ConversionError
from trtprep.graph.ir import Node, Value
from trtprep.graph.model import Model
from trtprep.graph.order import ancestors
from trtprep.rewrite.driver import Editor, rewrite
from trtprep.rewrite.randomness import switch_off_hint


@rewrite("updates of variables and counters dropped", ("State", "Update"))
def drop_updates(node: Node, editor: Editor) -> list[Value]:
    """A variable that is written  becomes  a constant with its saved value, and the writes go.

    If an output depends on the variable, the engine gives what the model's first call gives.
    """
    if node.op == "Update":
        return []
    editor.summary = "variables that only training writes made constant"
    writes = [user for user in node.output.users if user.op == "Update" and user.attrs["runs"]]
    writes = [write for write in writes if write.inputs[0] is node.output]
    if writes and node in editor.once(_live):
        if inexact := next((write for write in writes if not write.attrs["exact"]), None):
            raise ConversionError(
                f"an output depends on the variable '{node.name}', which node '{inexact.name}' changes during a call.",
                switch_off_hint(inexact) or "Export the model for inference, with its state as inputs and outputs.",
            )
        editor.change_meaning("the model kept state between calls, and now starts each call from its saved state")
    return [editor.constant(node.attrs["value"], name=node.name)]


def _live(model: Model) -> dict[Node, None]:
    return ancestors(model.graph.results)
