"""Run builder_process.py as a child process, and turn a crash of it into an answer."""

from __future__ import annotations

import ctypes
import dataclasses
import json
import logging
import platform
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from trtprep.bundle.plain_path import plain_path
from trtprep.engine.builder_records import EVENT_MARK, Answer, Event, Failure, Message, OnnxNode, Request
from trtprep.errors import ConversionError, first_line
from trtprep.report.progress import Progress, no_progress

_CHILD = Path(__file__).with_name("builder_process.py")


def run_child(request: Request, progress: Progress = no_progress) -> Answer:
    if request.onnx is None:
        return _run(request, progress)
    _give_back_free_memory()
    with plain_path(Path(request.onnx)) as onnx:
        return _run(dataclasses.replace(request, onnx=str(onnx)), progress)


def _give_back_free_memory() -> None:
    """glibc keeps hundreds of megabytes that the checks have freed, and the builder needs them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _run(request: Request, progress: Progress) -> Answer:
    transcript = _Transcript(progress)
    command = [sys.executable, str(_CHILD)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        assert child.stdin and child.stdout
        try:
            child.stdin.write(json.dumps(dataclasses.asdict(request)).encode() + b"\n")
            child.stdin.flush()
            for line in child.stdout:
                transcript.read(line.decode(errors="replace").rstrip())
            exit_code = child.wait()
        finally:
            child.kill()
    return transcript.answer or _crash(transcript, exit_code)


@dataclass
class _Transcript:
    """What the child has said so far. If it crashes, this tells where."""

    progress: Progress
    nodes: list[OnnxNode] = field(default_factory=list)
    is_parsed: bool = False
    answer: Answer | None = None
    last_line: str = ""  # that was not an event

    def read(self, line: str) -> None:
        if not line.startswith(EVENT_MARK):
            if line:
                logging.getLogger(__name__).debug("%s", line)
                self.last_line = line
            return
        event, content = json.loads(line.removeprefix(EVENT_MARK))
        if event == Event.NODE:
            self.nodes.append(OnnxNode(*content))
        elif event == Event.PARSED:
            self.is_parsed = True
        elif event == Event.PROGRESS:
            self.progress(content)
        elif event == Event.ANSWER:
            self.answer = Answer.from_json(content)


def _crash(transcript: _Transcript, exit_code: int) -> Answer:
    """A negative exit code is the number of the signal that ended the child."""
    how = signal.Signals(-exit_code).name if exit_code < 0 else first_line(transcript.last_line)
    if how == "SIGKILL":  # by name, since Windows has no signal.SIGKILL
        raise ConversionError("TensorRT was killed (SIGKILL).", "It probably ran out of memory: use smaller shapes.")
    was_parsing = transcript.nodes and not transcript.is_parsed
    error = Message.about(transcript.nodes[-1] if was_parsing else None, how)
    return Answer(failure=Failure.CRASH, errors=[error], nodes=transcript.nodes)
