"""Reads and writes `.varmsg` files: one VariableMessage in the gRPC form."""

from collections.abc import Iterator

from lodtool.errors import DataError
from lodtool.formats.params_out import ModelSink
from lodtool.formats.reader import Done
from lodtool.formats.variables import Model, ModelReader, Slot, refuse_foreign
from lodtool.formats.weights import gather
from lodtool.model.column import Block
from lodtool.storage.outputs import Output
from lodtool.wire.varmsg import Routing, from_message, routing_of, to_message


class MessageReader(ModelReader):
    format = "varmsg"

    @property
    def routing(self) -> Routing:
        return routing_of(self.source.peek(0, self.size))

    def _parse(self) -> Model:
        try:
            name, variable = from_message(self.source.peek(0, self.size))
        except DataError:
            refuse_foreign(self.source)
            raise
        return Model({name: Slot.of(variable)})


class MessageSink(ModelSink):
    def write(self, results: Iterator[Done[list[Block]]], out: Output) -> None:
        weight, *others = gather(self.inputs, results)
        if others:
            message = (
                f"a .varmsg holds one variable, not {len(others) + 1:,}: pick it with --fields"
            )
            raise DataError(message, location=weight.where._replace(field=None))
        reader = next(r for r in self.inputs.readers if r.source.name == weight.where.path)
        routing = reader.routing if isinstance(reader, MessageReader) else Routing()
        try:
            out.write(to_message(weight.name, weight.column.tensors()[0], **routing))
        except DataError as error:
            raise DataError(error.message, error.rule, weight.where) from None
