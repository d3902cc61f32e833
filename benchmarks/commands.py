"""Whole commands on local files."""

import os
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import orjson

import lodtool

from . import datasets
from .measure import LODTOOL, header, row


@dataclass
class Data:
    folder: Path
    mib: int
    only: list[str] | None

    def get(self, name, mib=None):
        return datasets.build(self.folder, name, mib or self.mib)

    def each(self, names=datasets.USUAL, mib=None):
        return ((name, self.get(name, mib)) for name in names if name in (self.only or names))

    def keep(self, made):
        """Move an output out of the scratch folder, which the next run empties."""
        return made.rename(self.folder / f"kept{made.suffix}")


@contextmanager
def compressing(meter, data, path):
    """The command that compresses an uncompressed copy."""
    plain = data.folder / "plain.recordio"
    with lodtool.open(path) as dataset:
        datasets.write(plain, dataset.raw(), layout=datasets.Layout("fluid", "none"))
    yield "merge", plain, "--compression", "snappy", "-o", meter.scratch / "a"
    plain.unlink()


def time_compress(meter, data, path):
    with compressing(meter, data, path) as command:
        return meter.lodtool(*command)


def startup(meter, data):
    header("ms", "`--help`", "`count`", "`inspect`", "`scan --records N:N+1`")
    for name, path in data.each():
        last = lodtool.count(path) * 5 // 7
        commands = (
            ("--help",),
            ("count", path),
            ("inspect", path),
            ("scan", path, "--records", last),
        )
        row(name, *(round(meter.lodtool(*command).seconds * 1000) for command in commands))


def core(meter, data):
    header("", "baseline", "`validate`", "`--quick`", "`merge`", "`split`", "compress")
    for name, path in data.each():
        checks = [meter.lodtool("validate", path, *more) for more in ((), ("--quick",))]
        merge = meter.lodtool("merge", path, "-o", meter.scratch / "a")
        split = meter.lodtool("split", path, "--parts", 7, "-o", meter.scratch)
        row(
            name,
            f"{meter.floor(path):.2f} s",
            *checks,
            merge,
            split,
            time_compress(meter, data, path),
        )


def cores(meter, data):
    """Needs Linux, and at least 2 cores."""

    def scaling(*command):
        one, two = (meter.lodtool(*command, "-j", jobs).seconds for jobs in (1, 2))
        serial = meter.serial_share(*command, "-j", 2)
        return one / two, f"{serial:.0%}", f"{1 / (serial + (1 - serial) / 16):.1f}"

    columns = ("serial", "16 jobs")
    header("2 jobs / 1", "baseline", "`validate`", *columns, "compress", *columns)
    first, second = sorted(os.sched_getaffinity(0))[:2]
    for name, path in data.each():
        pinned = (("taskset", "-c", on) for on in (first, f"{first},{second}"))
        one, two = (meter.floor(path, *prefix) for prefix in pinned)
        with compressing(meter, data, path) as command:
            row(name, one / two, *scaling("validate", path), *scaling(*command))


def every(meter, data):
    """Each command on each shape, to show what falls off a cliff. A dash is a refusal."""
    out = ("-o", meter.scratch / "a")
    commands = {
        "`validate`": ("validate",),
        "`stats`": ("stats",),
        "`scan`": ("scan",),
        "`--samples`": ("scan", "--samples"),
        "`rebatch`": ("rebatch", "--batch-size", 7, *out),
        "`shuffle`": ("shuffle", "--seed", 1, *out),
        "`split --size`": ("split", "--size", "5MB", *out),
        "`--ratio`": ("split", "--ratio", "a=8,b=2", *out),
        "`repair`": ("repair", *out),
        "to Parquet": ("convert", "--to", "parquet", "--rows", "records", *out),
        "to `.npz`": ("convert", "--to", "npz", *out),
    }
    header("s", *commands, "`write`", "`diff`")
    for name, path in data.each([*datasets.USUAL, *datasets.ODD], data.mib // 8):
        costs = [meter.lodtool(*command, path, codes=(0, 1)) for command in commands.values()]
        meter.lodtool("scan", path, *out, runs=0)
        costs.append(meter.lodtool("write", text := data.keep(out[1]), *out))
        meter.lodtool("convert", path, "--cast", "int64:int32", "--to", "recordio", *out, runs=0)
        text.unlink()
        costs.append(meter.lodtool("diff", "--ignore-dtype", path, cast := data.keep(out[1])))
        cast.unlink()
        row(name, *("-" if cost.code else cost.seconds for cost in costs))


def shapes(meter, data):
    header("", "baseline, s", "tensors", "`validate`", "goal, s", "`split`")
    for name, path in data.each(datasets.ODD):
        (summary,) = lodtool.inspect(path)
        tensors = summary.records * len(summary.fields)
        floor = meter.floor(path) if summary.dialect == "fluid" else None
        goal = floor and 0.15 + 2 * floor + tensors / 1e7
        split = meter.lodtool(
            "split", path, "--parts", min(summary.records, 7), "-o", meter.scratch
        )
        row(name, floor or "", f"{tensors:,}", meter.lodtool("validate", path), goal or "", split)


def pipes(meter, data):
    header("", "`validate`", "`cat \\| validate -`")
    for name, path in data.each():
        piped = meter.process("sh", "-c", 'cat "$1" | "$2" validate -', "sh", path, LODTOOL)
        row(name, meter.lodtool("validate", path), f"{piped.seconds:.2f} s")


def reshape(meter, data):
    header("", "`stats`", "`diff`", "`rebatch`", "`shuffle`", "`validate`, s", "compress, s")
    for name, path in data.each():
        out = ("-o", meter.scratch / "a.recordio")
        rebatch = meter.lodtool("rebatch", path, "--batch-size", 48, *out)
        meter.lodtool("merge", path, "--compression", "none", *out, runs=0)
        other = data.keep(out[1])
        diff = meter.lodtool("diff", path, other)
        other.unlink()
        shuffle = meter.lodtool("shuffle", path, "--seed", 1, "--temp-dir", meter.scratch, *out)
        bases = meter.lodtool("validate", path).seconds, time_compress(meter, data, path).seconds
        row(name, meter.lodtool("stats", path), diff, rebatch, shuffle, *bases)


def large(meter, data):
    header("text", "`validate`", "`shuffle --memory 1GB`")
    for mib in (data.mib, 10 * data.mib):
        path, out = data.get("text", mib), ("-o", meter.scratch / "a", "--temp-dir", meter.scratch)
        shuffle = meter.lodtool("shuffle", path, "--seed", 1, "--memory", "1GB", *out, runs=1)
        row(f"{mib:,} MiB", meter.lodtool("validate", path), shuffle)
    path.unlink()


def tables(meter, data):
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write_ipc(table, path):
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write(table)

    def read_ipc(path):
        with pa.OSFile(str(path)) as file:
            return pa.ipc.open_file(file).read_all()

    formats = {"arrow": (read_ipc, write_ipc), "parquet": (pq.read_table, pq.write_table)}
    header("", "to table", "/ (`validate` + pyarrow)", "back", "/ (pyarrow + compress)")
    for name, path in data.each():
        validate = meter.lodtool("validate", path).seconds
        compress = time_compress(meter, data, path).seconds
        for suffix, (read, write) in formats.items():
            there = meter.lodtool("convert", path, "-o", meter.scratch / f"a.{suffix}")
            kept = data.keep(meter.scratch / f"a.{suffix}")
            back = meter.lodtool("convert", kept, "-o", meter.scratch / "a.recordio")
            reading, table = meter.call(lambda: read(kept)), read(kept)  # noqa: B023
            writing = meter.call(lambda: write(table, kept))  # noqa: B023
            kept.unlink()
            ratios = there.seconds / (validate + writing), back.seconds / (reading + compress)
            row(f"{name}, {suffix}", there, ratios[0], back, ratios[1])


def json(meter, data):
    header("", "JSON, MB", "`scan`", "orjson's time / that", "`write`", "orjson's time / that")
    for name, path in data.each():
        for form in ((), ("--samples",)):
            scan = meter.lodtool("scan", path, *form, "-o", meter.scratch / "a.jsonl")
            kept = data.keep(meter.scratch / "a.jsonl")
            options = ("--batch-size", 32) if form else ()
            write = meter.lodtool("write", kept, *options, "-o", meter.scratch / "a")
            with open(kept, "rb") as file:
                lines = file.readlines(8 << 20)
            scale = kept.stat().st_size / sum(map(len, lines))
            values = list(map(orjson.loads, lines))
            dumps = scale * meter.call(lambda: all(map(orjson.dumps, values)))  # noqa: B023
            loads = scale * meter.call(lambda: all(map(orjson.loads, lines)))  # noqa: B023
            size = kept.stat().st_size // 10**6
            row(
                " ".join([name, *form]),
                size,
                scan,
                dumps / scan.seconds,
                write,
                loads / write.seconds,
            )
            kept.unlink()


def damage(meter, data):
    header("", "`validate`", "damaged", "all invalid", "`repair`", "damaged")
    for name, path in data.each():
        bad, out = data.folder / "bad.recordio", ("-o", meter.scratch / "a")
        content = np.fromfile(path, np.uint8)
        content[np.random.default_rng(0).integers(len(content), size=1000)] ^= 4
        content.tofile(bad)
        costs = [meter.lodtool("validate", path), meter.lodtool("validate", bad, codes=(1,))]
        repairs = (
            meter.lodtool("repair", path, *out),
            meter.lodtool("repair", bad, *out, codes=(3,)),
        )
        with lodtool.open(path) as dataset:
            datasets.write(bad, (record + b"\0" for record in dataset.raw()))
        row(name, *costs, meter.lodtool("validate", bad, codes=(1,)), *repairs)
        bad.unlink()


def shards(meter, data):
    header("10,000 shards of 100 kB / one file", "`count`", "`validate`", "`merge`")
    for name, path in data.each():
        folder, whole = data.folder / "shards", data.folder / "whole.recordio"
        with lodtool.open(path) as dataset:
            count = max(len(dataset) * 100_000 // path.stat().st_size, 1)
            shard = datasets.write(whole, islice(dataset.raw(), count)).read_bytes()
        folder.mkdir()
        for number in range(10_000):
            (folder / f"{number:05}.recordio").write_bytes(shard)
        whole.write_bytes(shard * 10_000)
        limited = ("sh", "-c", 'ulimit -n 256; exec "$@"', "sh", LODTOOL)
        cells = []
        for command in (("count",), ("validate",), ("merge", "-o", meter.scratch / "a")):
            many, one = (
                meter.process(*limited, *command, given).seconds for given in (folder, whole)
            )
            cells.append(f"{many:.2f} / {one:.2f} s")
        row(name, *cells)
        shutil.rmtree(folder)
        whole.unlink()


def weights(meter, data):
    path = data.folder / "model.pdiparams"
    matrix = np.random.default_rng(0).standard_normal((1024, 1024), "f4")
    path.write_bytes(datasets.encode([lodtool.LoDTensor(matrix)])[4:] * (data.mib // 4))
    header("`.pdiparams`", "`inspect`", "`validate --finite`", "to safetensors", "`cp`")
    commands = (
        ("inspect",),
        ("validate", "--finite"),
        ("convert", "-o", meter.scratch / "a.safetensors"),
    )
    copy = meter.process("cp", path, meter.scratch)
    row(
        f"{data.mib:,} MiB",
        *(meter.lodtool(*command, path) for command in commands),
        f"{copy.seconds:.2f} s",
    )
    path.unlink()


SUITES = (
    startup,
    core,
    cores,
    shapes,
    every,
    pipes,
    reshape,
    large,
    tables,
    json,
    damage,
    shards,
    weights,
)
