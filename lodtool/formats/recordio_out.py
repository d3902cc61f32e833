"""Writes RecordIO: copies the chunks that are already right, and encodes the rest."""

from collections.abc import Callable, Iterator
from functools import partial

from lodtool.formats.batch import Batch
from lodtool.formats.dicing import dice_ahead
from lodtool.formats.inputs import Inputs, Path, Plan, raise_error
from lodtool.formats.reader import EVERYTHING, SMALL_SPAN, Done, Reader
from lodtool.formats.recordio import RecordIOReader
from lodtool.formats.sink import Sink, require_fitting_name
from lodtool.storage.outputs import Guard, Output
from lodtool.storage.stored import Stored
from lodtool.wire.chunks import UNFINISHED, Chunk, Layout, chunk_cuts, encode_chunk
from lodtool.wire.records import Records


def open_recordio(guard: Guard, path: Path, force: bool) -> Output:
    require_fitting_name(path, "recordio")
    return guard.open(path, force, unfinished=UNFINISHED)


def output_layout(inputs: Inputs, dialect: str | None, compression: str | None) -> Layout:
    """The first input's layout, unless the user asks for another."""
    found = (reader.layout() for reader in inputs.readers if isinstance(reader, RecordIOReader))
    return Layout.choose(dialect, compression, next(filter(None, found), None))


def to_chunks(records: Records, layout: Layout) -> list[Stored]:
    return [Stored(encode_chunk(part, layout), len(part)) for part in chunk_cuts(records)]


def encode_batch(layout: Layout, batch: Batch) -> list[Stored]:
    return to_chunks(batch.records(), layout)


class RecordIOSink(Sink[list[Stored]]):
    options = ("dialect", "compression")
    unfinished = UNFINISHED
    bulky = True

    def job(self) -> Callable[[Batch], list[Stored]]:
        chosen = self.chosen
        return partial(encode_batch, output_layout(self.inputs, chosen.dialect, chosen.compression))

    def write(self, results: Iterator[Done[list[Stored]]], out: Output) -> None:
        for done in results:
            for chunk in done.value:
                out.write(chunk.data)


def _is_cut_as_stored(
    is_cut: Callable[[int, int], bool], layout: Layout, before: int, chunk: Chunk
) -> bool:
    """A chunk in another layout is decoded in any case."""
    return chunk.layout == layout and is_cut(before + chunk.first_record, chunk.records)


def stored_stream(
    inputs: Inputs,
    layout: Layout,
    is_cut: Callable[[int, int], bool] | None = None,
    wanted: range = EVERYTHING,
    tentative: bool = False,
) -> Iterator[Stored]:
    """All the records as verified chunks in `layout`.

    A large chunk comes in slices, unless `is_cut` says of its first record's number in the whole
    dataset and its record count that the caller needs it as small, whole chunks. Unless the
    caller's output is `tentative`, so that an error takes it back, no record is encoded before a
    checksum has vouched for it.
    """

    is_recordio = [isinstance(reader, RecordIOReader) for reader in inputs.readers]

    def recodes(reader: Reader) -> bool:
        return isinstance(reader, RecordIOReader) and reader.layout() != layout

    def plan() -> Plan:
        before = 0
        for number, reader in enumerate(inputs.readers):
            reader.prepare(inputs.workers)
            if isinstance(reader, RecordIOReader):
                own = range(wanted.start - before, wanted.stop - before)
                size = 2 * SMALL_SPAN if recodes(reader) else SMALL_SPAN
                cut = is_cut and partial(_is_cut_as_stored, is_cut, layout, before)
                dice = partial(dice_ahead, inputs, reader.source, cut) if cut else iter
                spans = reader.copy_spans(size, layout, dice, own, tentative)
                yield from ((reader, span) for span in spans)
                before += reader.stated_records
            else:
                # Only a later RecordIO input needs to know where it starts.
                before += reader.count() if is_cut and any(is_recordio[number:]) else 0
                yield from ((reader, span) for span in reader.spans(SMALL_SPAN))

    # A codec takes the GIL back after every block, which on threads costs a tenth of the time.
    threads = not recodes(inputs.readers[0]) and inputs.suits_threads(parses=False)
    for reader, event in inputs.events(partial(encode_batch, layout), plan(), threads=threads):
        if isinstance(event, Stored):
            yield event
        elif isinstance(event, Done):
            yield from event.value
        else:
            raise_error(reader, event)
