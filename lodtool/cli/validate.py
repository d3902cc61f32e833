from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

import lodtool
from lodtool.cli import options, terminal
from lodtool.errors import Finding, plural

if TYPE_CHECKING:
    from lodtool.ops.validate import Report

# With more inputs than this, only those with findings are shown, and only this many.
_MOST_INPUTS = 20
_DEPTHS = {
    "tensors": "",
    "container": ", checked as a container and not as tensors",
    "checksums": ", chunk checksums only",
}


@click.command("validate")
@options.paths
@options.flag("--abs", "absolute", help="Apply CheckAbsLoD in place of CheckLoD.")
@options.flag("--finite", help="Treat NaN and Inf as errors.")
@options.flag("--quick", help="Check only chunk headers and chunk checksums.")
@options.flag("--container", help="Check all but the records' contents.")
@options.flag("--strict", help="Fail on warnings too.")
@options.flag("--allow-empty", help="Accept an input with no records.")
@options.device
@options.scheduler
@options.as_json
@options.common
def command(as_json: bool, **given: Any) -> int:
    """Check every checksum, frame, tensor header and LoD.

    Goes on past faults, and exits with 1 if any input is invalid.

    \b
    Example:
      lodtool validate --finite shards/
    """
    reports = options.call(lodtool.validate, given)
    invalid = [report for report in reports if not report.valid]
    if as_json:
        for report in reports:
            terminal.say_json(report.to_json())
        return bool(invalid)
    shown = reports
    if len(reports) > _MOST_INPUTS:
        shown = [*invalid, *(r for r in reports if r.valid and r.findings)]
    for report in shown[:_MOST_INPUTS]:
        _show(report)
    if len(shown) > _MOST_INPUTS:
        terminal.say(f"{len(shown) - _MOST_INPUTS:,} more have findings; --json lists them all")
    if len(reports) > 1:
        records = plural(sum(report.records for report in reports), "record")
        verdict = f"{len(invalid):,} invalid" if invalid else "all valid"
        terminal.say(f"{plural(len(reports), 'input')}, {records}: {verdict}")
    return bool(invalid)


def _show(report: Report) -> None:
    label, color = ("valid  ", "green") if report.valid else ("INVALID", "red")
    records = plural(report.records, "record") + _DEPTHS[report.checked]
    terminal.say(f"{report.path}: {records}", label, color)
    if not report.findings:
        return
    show_findings(report.findings)
    totals = ", ".join(f"{count:,} {rule}" for rule, count in report.totals.items())
    if report.totals.total() > len(report.findings):
        terminal.say(f"in all: {totals}")
    if report.records and terminal.REPAIRABLE & report.totals.keys():
        terminal.say(terminal.REPAIR_ADVICE)


def show_findings(findings: list[Finding]) -> None:
    if not sys.stdout.isatty():
        for finding in findings:
            terminal.say(finding, f"{finding.severity}:")
        return
    rows = [[f.rule, f.location.inside_file(), f.message] for f in findings]
    table = terminal.table(["rule", "where", "what"], rows)
    table.columns[0].no_wrap, table.columns[1].max_width = True, 28
    for row, finding in zip(table.rows, findings, strict=True):
        row.style = "yellow" if finding.severity == "warning" else None
    terminal.console().print(table)
