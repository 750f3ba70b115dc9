"""`trtprep build`."""

from __future__ import annotations

import argparse
from pathlib import Path

from trtprep.bundle.manifest import read_manifest
from trtprep.cli.arguments import Commands, add_command, add_flags, given_options
from trtprep.cli.console import working
from trtprep.commands.build import rebuild
from trtprep.engine.narrowing import narrowed_profiles
from trtprep.errors import InputError, listing
from trtprep.options.asked_sizes import names_in
from trtprep.options.option import Group
from trtprep.options.table import flags_in, parse_options
from trtprep.report.terminal import print_report


def add_parser(commands: Commands) -> None:
    parser = add_command(commands, "build", "build a bundle's engine with the TensorRT on this machine", run)
    add = parser.add_argument
    add("folder", metavar="DIR", type=Path, help="the bundle")
    add("--batch", metavar="RANGE", help="another range for the open batch")
    add("--input", action="append", default=[], metavar="NAME=SHAPE", help="narrow an input's open sizes")
    add("--force", action="store_true", help="build even if nothing has changed")
    add_flags(parser, "the engine", flags_in(Group.ENGINE))


def run(arguments: argparse.Namespace) -> None:
    folder = arguments.folder
    manifest = read_manifest(folder)
    options = parse_options(**given_options(arguments))
    settings = options.settings.with_defaults(manifest.settings)
    if named := names_in(options.typed_inputs):
        raise InputError(
            f"--input: {listing(named)} is a name, and the bundle's sizes are tied already.",
            "Give a range, or -1 to leave that axis as it is.",
        )
    profiles = narrowed_profiles(manifest, options.inputs, options.batch)
    with working(arguments.verbose) as progress:
        report = rebuild(folder, settings, profiles, options.timing_cache, options.triton, arguments.force, progress)
    if arguments.json:
        print(report.to_json(), end="")
        return
    # Show the build stage alone, with the shapes that this engine takes.
    report.stages = report.stages[-1:]
    built = read_manifest(folder).built
    assert built
    for tensor in report.inputs:
        tensor.profile = built.profile.to_stored().get(tensor.name)
        has_several = tensor.profile and len(built.profiles) > 1
        tensor.profiles = [profile.to_stored()[tensor.name] for profile in built.profiles] if has_several else []
    print_report(report, str(folder))
