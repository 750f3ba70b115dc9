"""Start the process that runs TensorRT's builder, and outlive it if it crashes."""

from __future__ import annotations

import json
import logging
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trtprep.errors import ConversionError, first_line

_CHILD = Path(__file__).with_name("builder_process.py")
_MARK = "@trtprep "


def run_child(request: dict[str, Any], progress: Callable[[str], None] | None = None) -> dict[str, Any]:
    said: dict[str, list[Any]] = {"node": [], "parsed": [], "progress": [], "result": []}
    last_line = ""
    command = [sys.executable, str(_CHILD)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        assert child.stdin and child.stdout
        try:
            child.stdin.write(json.dumps(request).encode() + b"\n")
            child.stdin.flush()
            for line in (raw.decode(errors="replace").rstrip() for raw in child.stdout):
                if line.startswith(_MARK):
                    kind, content = json.loads(line.removeprefix(_MARK))
                    said[kind].append(content)
                    if kind == "progress" and progress:
                        progress(content)
                elif line:
                    logging.getLogger(__name__).debug("%s", line)
                    last_line = line
            code = child.wait()
        finally:
            child.kill()
    if said["result"]:
        return dict(said["result"][0])
    if -code == signal.SIGKILL:
        raise ConversionError("TensorRT was killed (SIGKILL).", "It probably ran out of memory: use smaller shapes.")
    node, op = said["node"][-1] if said["node"] and not said["parsed"] else (None, None)
    how = signal.Signals(-code).name if code < 0 else first_line(last_line)
    return {"failed": "crash", "errors": [{"text": how, "node": node, "op": op}], "nodes": said["node"]}
