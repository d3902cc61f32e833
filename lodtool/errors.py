"""What went wrong, and where."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

# The path of standard input in messages.
STDIN = "<stdin>"


class Location(NamedTuple):
    """A place in the data. Whatever does not apply, or is not known yet, is None."""

    path: str | None = None
    chunk: int | None = None
    offset: int | None = None
    line: int | None = None
    record: int | None = None
    field: str | None = None
    level: int | None = None

    def within(self, outer: "Location") -> "Location":
        """Fill in what only `outer` knows."""
        return Location._make(b if a is None else a for a, b in zip(self, outer, strict=True))

    def inside_file(self) -> str:
        """The place without its path, such as `chunk 1 at byte 5120, record 207, field f0`."""
        words = []
        if self.chunk is not None:
            words.append(f"chunk {self.chunk} at byte {self.offset}")
        elif self.offset is not None:
            words.append(f"byte {self.offset}")
        if self.line is not None:
            words.append(f"line {self.line}")
        elif self.record is not None:
            words.append(f"record {self.record}")
        if self.field is not None:
            words.append(f"field {self.field}")
        return ", ".join(words)

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.path, self.inside_file())))


@dataclass(frozen=True)
class Finding:
    """One fault in the data, under the name of the rule that it breaks."""

    rule: str
    message: str
    location: Location = field(default_factory=Location)
    severity: Literal["error", "warning"] = "error"

    def within(self, outer: Location) -> "Finding":
        return replace(self, location=self.location.within(outer))

    def to_error(self) -> "DataError":
        return DataError(self.message, self.rule, self.location)

    def to_json(self) -> dict[str, Any]:
        place = self.location._asdict()
        del place["path"]
        return {"severity": self.severity, "rule": self.rule, "message": self.message, **place}

    def __str__(self) -> str:
        return str(self.to_error())


class LodError(Exception):
    """Every error that lodtool raises about data or usage."""


class UsageError(LodError):
    """The request is wrong, or the machine cannot serve it: a missing file, no space."""


class DataError(LodError):
    """The data is invalid, damaged, of another format or unfit for the request."""

    def __init__(
        self, message: str, rule: str | None = None, location: Location | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.rule = rule
        self.location = location or Location()

    def at(self, **place: Any) -> Self:
        """Add the parts of a `Location` that the caller knows and the raiser did not."""
        self.location = self.location.within(Location(**place))
        return self

    def to_finding(self) -> Finding:
        return Finding(self.rule or "tensor", self.message, self.location)

    def __str__(self) -> str:
        text = ": ".join(filter(None, (str(self.location), self.message)))
        return f"{text} ({self.rule})" if self.rule else text


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
