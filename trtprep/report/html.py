"""The report as one page that needs no network and runs no script."""

from __future__ import annotations

from trtprep.report import picture
from trtprep.report.model import Check, Report
from trtprep.report.terminal import describe_profiles, describe_tensor, printable, verdict
from trtprep.version import __version__

PAGE_MARK = b'<meta name="generator" content="trtprep'
_MOST_NAMES = 300  # for each change


def page(report: Report) -> bytes:
    import jinja2  # slow to load, and most commands write no page

    def as_text(value: object) -> object:
        # Jinja's Markup is a subclass of str, and must keep its type.
        return printable(value) if type(value) is str else value

    loader = jinja2.PackageLoader("trtprep.report", "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, finalize=as_text, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    text = environment.get_template("page.html.jinja").render(
        report=report,
        version=__version__,
        checks=_checks_by_tensor(report),
        picture=picture,
        verdict=verdict,
        describe_profiles=describe_profiles,
        describe_tensor=describe_tensor,
        most_names=_MOST_NAMES,
    )
    return text.encode(errors="backslashreplace")  # a path may hold bytes that are not UTF-8


def _checks_by_tensor(report: Report) -> dict[str, dict[str, Check]]:
    """Return the table of checks, by row and then by stage: a row for each output, and one for inner tensors."""
    rows: dict[str, dict[str, Check]] = {}
    worst_inner: dict[str, Check] = {}
    for stage in report.stages:
        for check in stage.checks:
            if check.kind == "output":
                rows.setdefault(check.name, {})[stage.name] = check
            elif check.kind == "expected":
                rows.setdefault(f"{check.name} against --data", {})[stage.name] = check
        if inner := [check for check in stage.checks if check.kind == "inner"]:
            worst_inner[stage.name] = _worst(inner)
    if worst_inner:
        rows["worst inner tensor"] = worst_inner
    return rows


def _worst(inner: list[Check]) -> Check:
    """Return a check that stands for all of these: a failed one before an unverified one, then the largest error."""
    worst = max(inner, key=lambda each: (each.status == "failed", each.status != "passed", each.max_error or 0))
    detail = f"{worst.name}, of {len(inner)} compared"
    if worst.detail:
        detail += f": {worst.detail}"
    return Check(worst.name, "inner", worst.status, detail, worst.max_error)
