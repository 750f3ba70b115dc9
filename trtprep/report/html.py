"""The report as one page that needs no network and runs no script."""

from __future__ import annotations

from typing import Any

from trtprep.report import picture
from trtprep.report.model import Check, Report
from trtprep.report.terminal import describe_tensor, printable, verdict
from trtprep.version import __version__

PAGE_MARK = b'<meta name="generator" content="trtprep'
_MOST_NAMES = 300  # for each change


def page(report: Report) -> bytes:
    import jinja2  # slow to load, and most commands write no page

    def as_text(value: Any) -> Any:
        return printable(value) if type(value) is str else value

    loader = jinja2.PackageLoader("trtprep.report", "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, finalize=as_text, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return (
        environment.get_template("page.html.jinja")
        .render(
            report=report,
            version=__version__,
            checks=_checks_by_tensor(report),
            picture=picture,
            verdict=verdict,
            describe_tensor=describe_tensor,
            most_names=_MOST_NAMES,
        )
        .encode()
    )


def _checks_by_tensor(report: Report) -> dict[str, dict[str, Check]]:
    """Return a row for each output, and one for the worst of each stage's inner tensors."""
    rows: dict[str, dict[str, Check]] = {}
    worst: dict[str, Check] = {}
    for stage in report.stages:
        for check in stage.checks:
            if check.kind in ("output", "expected"):
                rows.setdefault(check.name + " against --data" * (check.kind == "expected"), {})[stage.name] = check
        if inner := [check for check in stage.checks if check.kind == "inner"]:
            check = max(inner, key=lambda each: (each.status == "failed", each.status != "passed", each.max_error or 0))
            detail = f"{check.name}, of {len(inner)} compared{': ' * bool(check.detail)}{check.detail}"
            worst[stage.name] = Check(check.name, "inner", check.status, detail, check.max_error)
    return rows | ({"worst inner tensor": worst} if worst else {})
