"""Checks every byte that can be checked, and goes on past faults."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Unpack

from lodtool.device.places import open_place
from lodtool.errors import DataError, Finding, Location, UsageError
from lodtool.formats.batch import Batch
from lodtool.formats.inputs import Inputs, Paths, Settings, raise_error
from lodtool.formats.reader import LARGE_SPAN, Done, Reader, Ready, Span
from lodtool.formats.recordio import RecordIOReader
from lodtool.model.schema import Schema, schema_change
from lodtool.ops.verdict import Verdict, vouch
from lodtool.storage.workers import Workers

# For each input. The totals count them all.
FINDINGS_A_RULE = 50


@dataclass
class Report:
    """What `validate` found in one input."""

    path: str
    valid: bool = True
    records: int = 0
    checked: str = "tensors"
    """How deep the check went: `checksums`, `container` or `tensors`."""
    findings: list[Finding] = field(default_factory=list)
    totals: Counter[str] = field(default_factory=Counter)
    """The number of findings under each rule, listed or not."""

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        return vars(self) | {"findings": findings, "totals": dict(self.totals)}


@dataclass
class _Check:
    """The job. It travels to the workers again with each task, and so learns what is `full`."""

    absolute: bool
    finite: bool
    container: bool
    full: tuple[str, frozenset[str]] = ("", frozenset())
    """An input, and the rules for which it needs no more findings put into words."""

    def __call__(self, batch: Batch) -> Verdict | None:
        if self.container:
            return None
        if not self.finite and (verdict := vouch(batch, self.absolute)):
            return verdict
        from lodtool.ops.checks import check_batch

        path, rules = self.full
        silent = rules if path == batch.place.path else frozenset()
        return check_batch(batch, self.absolute, self.finite, FINDINGS_A_RULE, silent)


class _Tally:
    """Builds one input's report from its events."""

    def __init__(self, path: str) -> None:
        self.report = Report(path)
        self.listed: Counter[str] = Counter()
        self.warned: set[object] = set()
        self.may_be_container = True
        self.errors = False

    def show(self, finding: Finding) -> None:
        self.errors |= finding.severity == "error" and finding.rule != "tensor"
        repeated = finding.rule == "fluid-misreads" and finding.message in self.warned
        if self.listed[finding.rule] < FINDINGS_A_RULE and not repeated:
            self.listed[finding.rule] += 1
            self.warned.add(finding.message)
            self.report.findings.append(finding.within(Location(self.report.path)))

    def add(self, finding: Finding) -> None:
        self.report.totals[finding.rule] += 1
        self.show(finding)

    def add_batch(self, done: Done[Verdict], first: list[Schema]) -> None:
        verdict, place = done.value, done.place
        self.report.totals.update(verdict.totals)
        self.errors |= verdict.errors
        self.may_be_container &= place.dialect in ("go", "elasticdl")
        findings = verdict.findings
        for record, count, schema, names in verdict.schemas:
            self.may_be_container &= not schema
            first += [schema][len(first) :]
            if schema != first[0]:
                self.report.totals["schema"] += count
                if schema not in self.warned and self.listed["schema"] < FINDINGS_A_RULE:
                    self.warned.add(schema)
                    change = schema_change(first[0], schema, names)
                    message = f"the record differs from the first: it has {change}"
                    findings.append(Finding("schema", message, Location(record=record), "warning"))
        for finding in sorted(findings, key=lambda finding: finding.location.record or 0):
            self.show(replace(finding, location=place.resolve(finding.location)))

    def finish(self, allow_empty: bool, strict: bool) -> Report:
        report = self.report
        if self.may_be_container and report.records and report.totals["tensor"]:
            report.checked = "container"
            report.findings = [f for f in report.findings if f.rule != "tensor"]
            del report.totals["tensor"]
        if not (report.records or allow_empty or self.errors or report.totals["tensor"]):
            message = "there are no records, as after a failed copy; --allow-empty accepts that"
            self.add(Finding("empty", message))
        report.valid = not (self.errors or report.totals["tensor"] or (strict and report.totals))
        return report


def validate(
    paths: Paths,
    *,
    absolute: bool = False,
    finite: bool = False,
    quick: bool = False,
    container: bool = False,
    strict: bool = False,
    allow_empty: bool = False,
    device: str = "cpu",
    scheduler: Any = None,
    **settings: Unpack[Settings],
) -> list[Report]:
    """Check every checksum, frame, tensor header and LoD. Returns one report an input.

    `absolute` applies CheckAbsLoD in place of CheckLoD; `finite` makes NaN and Inf errors; `quick`
    checks only chunk headers and chunk checksums; `container` leaves the records unparsed; `strict`
    lets warnings fail. With a `device` such as `"cuda:0"`, that GPU does the bulk of the work.
    With a `scheduler`, an address or a `distributed.Client`, that Dask cluster does.
    """
    if (quick or container) and (absolute or finite):
        raise UsageError("--abs and --finite look into tensors, which --quick and --container skip")
    job = _Check(absolute, finite, container or quick)
    gpu = open_place(device, scheduler)
    with Inputs(paths, scheduler=scheduler, **settings) as inputs:
        tallies = {reader: _Tally(reader.source.name) for reader in inputs.readers}
        first: list[Schema] = []
        here = inputs if inputs.workers.is_local else None
        plan = inputs.plan_each(partial(_spans, quick, not (finite or gpu), here))
        if gpu:
            from lodtool.formats.screen_check import Checker

            plan = Checker(gpu, quick, container, absolute, finite).plan(inputs, plan)
        for reader, event in inputs.events(job, plan, threads=quick):
            tally = tallies[reader]
            if isinstance(event, Done):
                tally.report.records += event.place.count
                if event.value:
                    tally.add_batch(event, first)
                    full = (rule for rule, n in tally.listed.items() if n >= FINDINGS_A_RULE)
                    job.full = tally.report.path, frozenset(full)
            elif isinstance(event, Finding):
                tally.add(event)
            else:
                try:
                    raise_error(reader, event)
                except DataError as error:
                    tally.add(error.to_finding())
    for reader, tally in tallies.items():
        tally.report.checked = "container" if job.container else "tensors"
        if isinstance(reader, RecordIOReader):
            tally.report.records = reader.stated_records
            tally.report.checked = "checksums" if quick else tally.report.checked
    return [tally.finish(allow_empty, strict) for tally in tallies.values()]


def _spans(quick: bool, skim: bool, inputs: Inputs | None, reader: Reader) -> Iterator[Span]:
    try:
        reader.prepare(inputs.workers if inputs else Workers(1))
        if quick and isinstance(reader, RecordIOReader):
            yield from reader.copy_spans(LARGE_SPAN, None)
        else:
            yield from reader.skim() if skim else reader.spans(LARGE_SPAN)
    except DataError as error:
        yield Ready([error.to_finding()])
