"""Between formats: any reader, an optional change to the columns, any sink."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Unpack

from lodtool.device.places import open_place
from lodtool.errors import STDIN, LodError, UsageError, plural
from lodtool.formats.inputs import Inputs, Path, Paths, Settings
from lodtool.formats.reader import Done, Reader
from lodtool.formats.sink import TARGETS, SinkOptions, format_by_name
from lodtool.model import casts
from lodtool.model.dtypes import DType
from lodtool.ops.merge import Copied
from lodtool.ops.transform import Transform
from lodtool.storage import paths as names
from lodtool.storage.outputs import is_temporary_of
from lodtool.storage.shards import make_folder

# Up to this size an input is one worker's task. A larger one is shared among them all.
_SMALL_INPUT = 32 << 20

Task = tuple[Inputs, str]


@dataclass
class _Recipe:
    to: str
    chosen: SinkOptions
    changes: dict[DType, DType]
    from_abs: bool
    records: slice | None
    device: str

    def run(self, inputs: Inputs, output: str, force: bool) -> Copied:
        sink, total = TARGETS[self.to].load()(inputs, self.chosen), 0

        def counted(results: Iterator[Done[Any]]) -> Iterator[Done[Any]]:
            nonlocal total
            for done in results:
                total += done.place.count
                yield done

        with inputs.guard().open(output, force, sink.text, sink.unfinished) as out:
            job = Transform(self.changes, self.from_abs, sink.job())
            plan = inputs.plan(sink.span, self.records)
            if gpu := open_place(self.device):
                from lodtool.device.values import cast_from_host
                from lodtool.formats.screen_decode import Decoder

                job.cast = partial(cast_from_host, gpu)
                as_is = self.to == "recordio" and not self.changes
                plan = Decoder(gpu, "records" if as_is else "columns", self.changes).plan(
                    inputs, plan
                )
            results: Iterator[Done[Any]]
            if sink.bulky:
                parses = self.to != "recordio" or bool(self.changes or inputs.fields.keep)
                results = (done for _, done in inputs.hand_over(job, plan, parses))
            else:
                results = inputs.map(job, plan)
            sink.write(counted(results), out)
        return Copied(total, out.size)

    def run_task(self, task: Task) -> Copied:
        """The output was checked before, so a second run of the task may replace the first's."""
        with task[0] as inputs:
            return self.run(inputs, task[1], force=True)


def choose_format(output: str, to: str | None) -> str:
    to = to or format_by_name(output)
    if to not in TARGETS:
        raise UsageError(f"say which format to write with --to: {', '.join(TARGETS)}")
    return to


def convert(
    paths: Paths,
    output: Path,
    *,
    to: str | None = None,
    cast: Sequence[str] = (),
    from_abs: bool = False,
    fields: Sequence[str] | None = None,
    records: slice | None = None,
    batch_size: int | None = None,
    rows: str | None = None,
    keys: str | None = None,
    dialect: str | None = None,
    compression: str | None = None,
    force: bool = False,
    resume: bool = False,
    device: str = "cpu",
    scheduler: Any = None,
    **settings: Unpack[Settings],
) -> Copied:
    """Write the inputs in the format that `to`, or else the output's extension, names.

    Each of `cast` reads like `"float32:float16"`. `from_abs` makes absolute LoDs relative.
    `batch_size` rows of another tool's table, or samples of JSON Lines, make a record.
    If `output` is a folder, or ends in a slash, each input becomes one file in it, and `resume`
    skips those that are there. The bytes written are the same on a `device` such as `"cuda:0"`, and
    on the Dask cluster of a `scheduler`.
    """
    output = names.localise(output)
    to_folder = output.endswith(("/", os.sep)) or (output != "-" and names.is_folder(output))
    to = choose_format("" if to_folder else output, to)
    sink_type, chosen = TARGETS[to].load(), SinkOptions(rows, keys, dialect, compression)
    for option, value in asdict(chosen).items():
        if value is not None and option not in sink_type.options:
            raise UsageError(f"--{option} does not apply to {to}")
    if (resume and not to_folder) or (records and to_folder):
        raise UsageError("--resume needs a folder as the output, and --records a single file")
    if scheduler is not None and output == "-":
        raise UsageError("a cluster's workers cannot write to this standard output")
    open_place(device, scheduler)
    changes = dict(map(casts.parse_cast, [cast] if isinstance(cast, str) else cast))
    recipe = _Recipe(to, chosen, changes, from_abs, records, device)
    with Inputs(
        paths, fields=fields, batch_size=batch_size, scheduler=scheduler, **settings
    ) as inputs:
        if to_folder:
            tasks = _folder_tasks(inputs, output, TARGETS[to].suffixes[0], force, resume)
        elif inputs.workers.is_local:
            return recipe.run(inputs, output, force)
        else:
            inputs.guard().check(output, force)
            tasks = [(inputs.only(inputs.readers), names.anchor(output))]
        return _run_all(inputs, recipe, tasks, threads=sink_type.bulky)


def _folder_tasks(
    inputs: Inputs, folder: str, suffix: str, force: bool, resume: bool
) -> list[Task]:
    readers: dict[str, Reader] = {}
    for reader in inputs.readers:
        name = reader.source.name
        stem = "data" if name == STDIN else os.path.splitext(names.split(name.rstrip("/"))[1])[0]
        if other := readers.get(stem + suffix):
            raise UsageError(f"{other.source.name} and {name} would both become {stem}{suffix}")
        readers[stem + suffix] = reader
    present, guard = set(names.list_folder(folder) if names.exists(folder) else ()), inputs.guard()
    for name in present.intersection(readers):
        guard.check(names.join(folder, name), force or resume)
    if resume and (finished := present.intersection(readers)):
        inputs.notify(f"skipped {plural(len(finished), 'finished output')}")
    make_folder(folder)
    wanted = (name for name in readers if not (resume and name in present))
    return [
        (inputs.only([readers[name]]), names.anchor(names.join(folder, name))) for name in wanted
    ]


def _run_all(inputs: Inputs, recipe: _Recipe, tasks: list[Task], threads: bool) -> Copied:
    sizes = {path: part.total_bytes() for part, path in tasks}
    total, done, copied = sum(filter(None, sizes.values())), 0, Copied(0, 0)
    small, large = list[Task](), list[Task]()
    for part, path in tasks:
        size = sizes[path]
        is_small = size is not None and size <= _SMALL_INPUT and recipe.device == "cpu"
        (small if is_small or not inputs.workers.is_local else large).append((part, path))

    def results() -> Iterator[tuple[Task, Copied]]:
        yield from inputs.work(recipe.run_task, small, threads)
        for part, path in large:
            part.workers, part.notify = inputs.workers, inputs.notify
            part.progress = lambda own, _: inputs.progress(done + own, total)
            yield (part, path), recipe.run_task((part, path))

    for (_, path), one in results():
        copied.records += one.records
        copied.bytes += one.bytes
        done += sizes[path] or 0
        inputs.progress(done, total)
    if tasks:
        _remove_leftovers([path for _, path in tasks])
    return copied


def _remove_leftovers(outputs: list[str]) -> None:
    """Remove what a killed worker, or an earlier run, had begun of outputs that are now whole."""
    folder, bases = names.split(outputs[0])[0], {names.split(path)[1] for path in outputs}
    with suppress(LodError):
        for name in filter(is_temporary_of(bases), names.list_folder(folder)):
            names.remove(names.join(folder, name))
