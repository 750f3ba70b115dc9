"""`trtprep inspect`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import textwrap
from collections.abc import Iterator
from pathlib import Path

from trtprep.cli.arguments import MODEL_HELP, Commands, add_command, add_flags, given_options
from trtprep.cli.console import working
from trtprep.commands.inspect.dry_run import inspect_model
from trtprep.commands.inspect.model import Finding, Inspection, Signature
from trtprep.commands.inspect.stored import StoredBundle, inspect_bundle, is_bundle
from trtprep.errors import InputError, listing
from trtprep.options.option import Group
from trtprep.options.table import FLAGS, flags_in
from trtprep.report.terminal import describe_tensor, print_lines, print_report
from trtprep.targets.table import TARGETS

_MARGIN, _WIDTH = 11, 120


def add_parser(commands: Commands) -> None:
    parser = add_command(commands, "inspect", "show what a model holds, what blocks it, and how to convert it", run)
    parser.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}, or a bundle")
    add_flags(parser, "what to look at", flags_in(Group.MODEL))
    add_flags(parser, "how it would be converted", flags_in(Group.INTERFACE, Group.FRAMES, Group.GRAPH))


def run(arguments: argparse.Namespace) -> None:
    folder = Path(arguments.model).expanduser()
    options = given_options(arguments)
    if is_bundle(folder):
        if options:
            first = FLAGS[next(iter(options))]
            raise InputError(f"{first.flag} is for a model, and this is a bundle.", "Drop it.")
        _show_bundle(inspect_bundle(folder), arguments)
        return
    with working(arguments.verbose) as progress:
        result = inspect_model(arguments.model, options, progress)
    if arguments.json:
        print(json.dumps({"kind": "model", **dataclasses.asdict(result)}, indent=1))
    else:
        print_lines(_model_lines(result))


def _entry(title: str, text: str) -> str:
    """Return the text, wrapped and indented, with the title in its margin."""
    wrap = textwrap.TextWrapper(_WIDTH - _MARGIN, break_long_words=False, break_on_hyphens=False).fill
    body = textwrap.indent("\n".join(map(wrap, text.splitlines())), " " * _MARGIN)
    return f"{title:<{_MARGIN}}{body.lstrip()}"


def _model_lines(result: Inspection) -> Iterator[str]:
    yield _entry("model", f"{result.model}: {result.source_format or 'not read'}")
    for signature in result.signatures:
        is_used = (signature.tags, signature.key) == (result.tags, result.signature)
        yield _entry("signature", _describe_signature(signature) + (" (shown below)" if is_used else ""))
    for role, tensors in (("input", result.inputs), ("output", result.outputs)):
        yield from (_entry(role, describe_tensor(tensor)) for tensor in tensors)
    yield _entry("size", f"{sum(result.ops.values()):,} nodes, {result.parameters:,} parameters")
    yield _entry("ops", ", ".join(f"{op}\N{MULTIPLICATION SIGN}{count:,}" for op, count in result.ops.items()))
    yield from _findings("loop", result.loops) or [_entry("loops", "none")]
    yield from _findings("leftover", result.leftovers) or [_entry("leftovers", "none")]
    yield f"\nFor {TARGETS[result.target].title}:"
    yield from _findings("adapted", result.adapted)
    for blocker in result.blockers:
        nodes = f" ({listing(blocker.nodes, 3)})" if blocker.nodes else ""
        yield _entry("BLOCKER", f"{blocker.what}{nodes}.\n{blocker.action}")
    if not result.blockers:
        yield _entry("blockers", "none found. Nothing was compared or built: `convert` does that.")
    yield from (_entry("note", notice) for notice in result.notices)
    yield from (_entry("choice", choice) for choice in result.choices)
    yield f"\n{result.command or 'No command converts this model until its last blocker is dealt with.'}"


def _describe_signature(signature: Signature) -> str:
    inputs = ", ".join(tensor.name for tensor in signature.inputs)
    outputs = ", ".join(tensor.name for tensor in signature.outputs)
    call = f"{signature.key}({inputs}) -> {outputs}" if signature.key else "none"
    return f"{call}, tagged {','.join(signature.tags)}"


def _findings(title: str, findings: list[Finding]) -> list[str]:
    """Return an entry for each group of findings that differ only in their nodes."""
    by_action: dict[tuple[str, str], list[str]] = {}
    for each in findings:
        by_action.setdefault((each.what, each.action), []).extend(each.nodes)
    entries = []
    for (what, action), nodes in by_action.items():
        prefix = "" if what in ("", title) else f"{what} "
        entries.append(_entry(title, f"{prefix}{listing(nodes, 2)}: {action}"))
    return entries


def _show_bundle(stored: StoredBundle, arguments: argparse.Namespace) -> None:
    manifest, report = stored.manifest, stored.report
    if arguments.json:
        content = {
            "kind": "bundle",
            "manifest": json.loads(manifest.to_json()) if manifest else None,
            "report": report.to_dict(),
            "files": stored.files,
            "command": stored.command,
        }
        print(json.dumps(content, indent=1))
        return
    made = "a run that failed"
    if manifest:
        made = f"a bundle for {TARGETS[manifest.target].title}, in {manifest.precision}"
    print_lines([f"{arguments.model}: {made}, from {report.model}", ""])
    print_report(report, arguments.model)
    lines = [f"file    {name}: {state}" for name, state in stored.files.items()]
    if report.error:
        lines.append(f"error   {report.error['cause']}\n        {report.error['remedy']}")
    if stored.command:
        lines += ["", stored.command]
    print_lines(lines)
