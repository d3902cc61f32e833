"""Names the files, and the records, that people mistake for Paddle's."""

import codecs

from lodtool.wire.blocks import masked_crc32c

_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_SIGNATURES: dict[bytes | tuple[bytes, ...], str] = {
    b"\x0a\x23\xd7\xce": (
        "this is MXNet or SageMaker RecordIO, an unrelated format with the same name; "
        "read it with mxnet.recordio"
    ),
    _PICKLES: (
        "this is a Python pickle, such as a .pdparams file; opening one can run code, so lodtool "
        "does not: load it with paddle.load if you trust it"
    ),
    b"version https://git-lfs": "this is a Git LFS pointer, not the data; run `git lfs pull`",
    b"\x1f\x8b": "this is a gzip file; read it with `zcat FILE | lodtool COMMAND -`",
}


def name_file(head: bytes) -> str | None:
    """Say what a file that starts with `head` is, and what to do about it."""
    if len(head) >= 12 and masked_crc32c(head[:8]) == int.from_bytes(head[8:12], "little"):
        return "this is a TFRecord file; read it with tf.data.TFRecordDataset"
    if head.removeprefix(codecs.BOM_UTF8).lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "this is an HTML page, most likely a failed download; fetch the file again"
    return next((name for start, name in _SIGNATURES.items() if head.startswith(start)), None)


def name_record(record: bytes) -> str:
    """Say what a record that is not tensors looks like, without interpreting it."""
    if not record:
        return "empty"
    # Protocol 0 has no magic: it opens a tuple, list or dict, and ends with STOP.
    if record.endswith(b".") and record.startswith((*_PICKLES, b"(I", b"(l", b"(d", b"(c", b"((")):
        return "pickle"
    if record.startswith((b"\xff\xd8\xff", b"\x89PNG")):
        return "image"
    text = record[:4096].decode(errors="replace")[:1000]
    if "\ufffd" not in text and "".join(text.split()).isprintable():
        return "JSON" if text.lstrip().startswith(("{", "[")) else "text"
    return "protobuf" if record[0] in b"\x08\x0a\x12" else "binary"
