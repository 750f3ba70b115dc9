"""Flags that several commands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any


def add_command(commands: Any, name: str, summary: str, run: Callable[..., None], epilog: str | None = None) -> Any:
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = commands.add_parser(name, help=summary, description=description, epilog=epilog, allow_abbrev=False)
    parser.set_defaults(run=run)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("-v", "--verbose", action="store_true", help="show what TensorFlow and TensorRT print")
    return parser


def add_build_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the engine").add_argument
    add("--workspace", metavar="MIB", help="the most scratch memory that a layer may use")
    add("--timing-cache", metavar="FILE", help="read and update this cache, to build faster next time")
    add("--dla", metavar="CORE", help="run on this DLA core, and on the GPU what it can't run")
    add("--plugin", action="append", default=[], metavar="LIBRARY", help="load a TensorRT plugin library")
    add(
        "--compute-capability",
        action="append",
        default=[],
        metavar="8.6",
        help="for TensorRT-RTX: the GPUs to build for",
    )
    add("--triton", metavar="REPOSITORY", help="also write the model into this Triton model repository")


def add_tolerances(add: Callable[..., object]) -> None:
    add("--rtol", type=float, help="relative tolerance; default: 1e-4")
    add("--atol", type=float, help="absolute tolerance; default: 1e-4 of a tensor's largest value")
