"""Protobuf message classes from a table of their fields, so that no generated code is shipped."""

from functools import cache
from typing import Any

from lodtool import extras

# For each message, its fields as `number name type`. A type that ends in `*` repeats.
Messages = tuple[tuple[str, str], ...]


def message_class(messages: Messages, syntax: str, purpose: str) -> Any:
    """The class of the first of the `messages`."""
    extras.require("models", purpose)
    return _build(messages, syntax)


@cache
def _build(messages: Messages, syntax: str) -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="lodtool.proto", syntax=syntax)
    for name, fields in messages:
        message = file.message_type.add(name=name)
        for number, field_name, kind in map(str.split, fields.split(",")):
            label = kinds.LABEL_REPEATED if kind.endswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if kind[0].isupper():
                field.type, field.type_name = kinds.TYPE_MESSAGE, kind.rstrip("*")
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.rstrip('*').upper()}")
    # A pool of its own, so that nothing collides with Paddle's in the same process.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(messages[0][0]))
