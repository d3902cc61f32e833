"""The GPU path, held equal to the CPU. With LODTOOL_TEST_DEVICE=cuda:0 it runs on a real one."""

import os
import pickle
import runpy
import threading

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import lodtool
from lodtool import DataError, LodError, LoDTensor, SelectedRows, UsageError
from lodtool.cli.main import cli
from lodtool.device import cases, chunks, compare, values
from lodtool.device.gpu import Gpu, kernel_source
from lodtool.formats import hauls, screen_decode
from lodtool.formats.inputs import Inputs
from lodtool.storage import spans
from lodtool.wire.chunks import Layout, encode_chunk
from lodtool.wire.records import Records
from tests import reference
from tests.standin import cupy
from tests.standin.fixture import gpu as gpu
from tests.standin.fixture import standin_only
from tests.standin.kernels import KernelFault
from tests.support import CORPUS, ROOT, random_tensor, sentences

RECORDIO = sorted(CORPUS.glob("*/*.recordio"))
VALID = sorted(CORPUS.glob("valid/*.recordio"))


def name(path):
    return f"{path.parent.name}/{path.stem}"


def write(path, records, **options):
    return reference.write(path, [reference.record(*record) for record in records], **options)


def frames(count, seed=0):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([3, 30, 3000], count, p=[0.6, 0.37, 0.03]).tolist()
    return [(random_tensor(rng, 2, dtype="float32", row=(8,), longest=n),) for n in sizes]


def same_reports(gpu, paths, **options):
    """Validate in both places. Returns the reports, and what was said to be left to the CPU."""
    notes = []
    found = lodtool.validate(paths, device=gpu.name, notify=notes.append, **options)
    assert found == lodtool.validate(paths, jobs=1, **options)
    return found, "".join(notes)


def same_conversion(gpu, folder, paths, to, **options):
    """Convert in both places. Returns the bytes or the error, and what was left to the CPU."""
    notes, results = [], []
    for settings in ({"jobs": 1}, {"device": gpu.name, "notify": notes.append}):
        try:
            lodtool.convert(paths, folder / "out", to=to, force=True, **options, **settings)
            results.append((folder / "out").read_bytes())
        except LodError as error:
            results.append(f"{type(error).__name__}: {error}")
    assert results[0] == results[1]
    return results[0], "".join(notes)


def is_on(gpu, array):
    return isinstance(array, gpu.xp.ndarray) and array.device.id == gpu.number


@pytest.mark.parametrize("operation", compare.OPERATIONS)
def test_each_operation_equals_its_cpu_twin(gpu, operation):
    if operation == "message":
        pytest.importorskip("google.protobuf")
    for seed in range(8 if operation in ("inflate", "columns") else 2):
        found = compare.run_both(gpu, operation, seed)
        assert found.cases and not found.differences


@pytest.mark.parametrize("operation", ["inflate", "columns", "check-lod", "check-abs-lod"])
def test_the_seeded_inputs_are_both_good_and_damaged(operation):
    own = compare.OPERATIONS[operation]
    results = [one for case in own.cases(np.random.default_rng(0)) for one in own.on_cpu(*case)]
    assert len(results) >= 500 and 0.2 < np.mean([not one for one in results]) < 0.8


def test_every_cast_that_the_device_takes_on(gpu):
    inputs = cases.casts(np.random.default_rng(0), cases.CASTS)
    assert not compare.run_both(gpu, "cast", inputs=inputs).differences


def test_every_snappy_element(gpu):
    """Encoders use few of the tags, so these are put together from random ones."""
    rng, made = np.random.default_rng(0), []
    for _ in range(2000):
        size, kind, tail = int(rng.integers(1, 65)), int(rng.integers(4)), int(rng.integers(3))
        back, width = int(rng.integers(14)), int(rng.integers(1, 5))
        size = size % 8 + 4 if kind == 1 else size % 5 + 1 if kind == 0 else size
        element = [
            bytes([59 + width << 2]) + (size - 1).to_bytes(width, "little") + bytes(size),
            bytes([(size - 4) % 8 << 2 | 1, back]),
            bytes([size - 1 << 2 | 2, back, 0]),
            bytes([size - 1 << 2 | 3, back, 0, 0, 0]),
        ][kind]
        plain = bytearray(reference.u32(8 + size + tail) + rng.bytes(8))
        body = reference.varint(12 + size + tail) + b"\x2c" + plain + element + b"\0\0" * tail
        for _ in range(size):
            plain.append(plain[-min(back, 12)] if kind else 0)
        stream = reference.snappy_stream(bytes(plain) + bytes(tail))
        header = b"\1" + len(body).to_bytes(2, "big") + stream[10:14]
        made.append(reference.sealed(b"snappy\0" + header + body, 1))
    assert 1500 < sum(map(bool, compare.OPERATIONS["inflate"].on_cpu(made))) < 2000
    assert not compare.run_both(gpu, "inflate", inputs=[(made,)]).differences


def test_kernels_refuse_ranges_outside_their_buffers(gpu):
    with gpu.active():
        data = gpu.upload(np.full(40, 7, np.uint8))
        starts = gpu.upload(np.array([-1, 33, 2**63 - 4, -(2**63), 32]))
        sizes = gpu.upload(np.full(5, 8))
        assert gpu.gather(data, starts, gpu.offsets(sizes)).tolist() == [0] * 32 + [7] * 8
        assert chunks.checksums(gpu, chunks.CRC32, data, starts, sizes).tolist()[:4] == [0] * 4


@pytest.mark.parametrize(
    "options",
    [{}, {"finite": True, "absolute": True}, {"quick": True}, {"container": True}],
    ids=str,
)
def test_validate_gives_the_cpus_findings_on_the_corpus(gpu, options):
    for folder in sorted({path.parent for path in RECORDIO} - {CORPUS / "foreign"}):
        same_reports(gpu, sorted(folder.glob("*.recordio")), **options)


@pytest.mark.parametrize("path", RECORDIO, ids=name)
def test_each_corpus_file_gives_the_cpus_findings_and_bytes(gpu, tmp_path, path):
    (report,), left = same_reports(gpu, path)
    if path in VALID:
        assert bool(left) == ("schema" in report.totals)
    same_conversion(gpu, tmp_path, path, "recordio", dialect="fluid", compression="none")
    same_conversion(gpu, tmp_path, path, "recordio", cast=["float32:float16", "int64:int32"])


def test_thousands_of_damaged_chunks_and_records(gpu, tmp_path):
    rng = np.random.default_rng(1)
    records = [reference.record(*record) for record in sentences(1500, longest=3)]
    pieces = [reference.chunk([cases.damage(rng, record)]) for record in records]
    pieces += [chunk for _ in range(2) for (some,) in cases.stored_chunks(rng) for chunk in some]
    # A stray byte after each chunk makes it a span of its own, to be judged alone.
    paths = [tmp_path / f"{number}.recordio" for number in range(0, len(pieces), 40)]
    for path in paths:
        path.write_bytes(b"?".join(pieces[int(path.stem) :][:40]))
    rules = {rule for report in same_reports(gpu, paths)[0] for rule in report.totals}
    assert rules >= {"checksum", "compression", "framing", "tensor", "lod-start", "lod-height"}


@pytest.mark.parametrize("snappy", [True, False])
@pytest.mark.parametrize("per_chunk", [3, 1000])
def test_batches_are_cut_where_the_cpu_cuts_them(gpu, tmp_path, monkeypatch, snappy, per_chunk):
    monkeypatch.setattr(spans, "WINDOW_BYTES", 70_000)
    monkeypatch.setattr(screen_decode.Decoder, "haul_bytes", 200_000)
    path = write(tmp_path / "a.recordio", frames(500), snappy=snappy, per_chunk=per_chunk)

    def batches(form):
        with Inputs(path, jobs=1, notify=pytest.fail) as inputs:
            plan = inputs.plan(60_000)
            plan = screen_decode.Decoder(gpu, form).plan(inputs, plan) if form else plan
            return list(inputs.map(lambda batch: bytes(batch.records().payload), plan))

    expected = batches(None)
    assert len(expected) > 10 and batches("records") == batches("columns") == expected


@pytest.mark.parametrize("snappy", [True, False])
def test_a_large_chunk_good_and_damaged(gpu, tmp_path, monkeypatch, snappy):
    monkeypatch.setattr("lodtool.ops.validate.LARGE_SPAN", 50_000)
    records = frames(200)
    good = write(tmp_path / "good.recordio", records, snappy=snappy)
    for options in ({"finite": True}, {"quick": True}):
        (report,), left = same_reports(gpu, good, **options)
        assert report.valid and report.records == 200 and not left
    records[150][0].data[-1, -1] = np.inf
    odd = write(tmp_path / "odd.recordio", records, snappy=snappy)
    flipped = tmp_path / "flipped.recordio"
    flipped.write_bytes(good.read_bytes()[:-1] + b"?")
    reports, left = same_reports(gpu, [odd, good, flipped], finite=True)
    assert [list(report.totals) for report in reports] == [["non-finite"], [], ["checksum"]]
    assert "faulty" in left
    assert not same_reports(gpu, flipped, quick=True)[0][0].valid


def test_shards_of_several_schemas_stay_on_the_device(gpu, tmp_path):
    for number in range(6):
        write(tmp_path / f"{number}.recordio", [sentences, frames][number % 2](30), per_chunk=7)
    reports, left = same_reports(gpu, tmp_path, strict=True)
    assert [report.valid for report in reports] == [True, False] * 3 and not left


def test_elasticdl_may_carry_either_checksum(gpu, tmp_path):
    records = Records.join(reference.record(*record) for record in sentences(5))
    old = reference.sealed(bytes(records.payload), 5)
    (tmp_path / "a.recordio").write_bytes(encode_chunk(records, Layout("elasticdl", "none")) + old)
    (report,), left = same_reports(gpu, tmp_path / "a.recordio")
    assert report.valid and report.records == 10 and not left


def test_what_the_device_cannot_read_is_said_to_go_to_the_cpu(gpu):
    (report,), left = same_reports(gpu, CORPUS / "dialects" / "go_gzip.recordio")
    assert report.valid and "to the CPU" in left and "codec" in left


def test_a_pipe(gpu, tmp_path):
    path, pipe = write(tmp_path / "a.recordio", frames(100), per_chunk=9), tmp_path / "pipe"
    os.mkfifo(pipe)
    writer = threading.Thread(target=pipe.write_bytes, args=[path.read_bytes()], daemon=True)
    writer.start()
    (report,) = lodtool.validate(pipe, device=gpu.name, notify=pytest.fail)
    writer.join()
    assert report.valid and report.records == 100


@pytest.mark.parametrize("to", ["recordio", "jsonl", "parquet", "arrow"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cast": ["float32:bfloat16"], "names": "x", "records": slice(5, 70)},
        {"cast": ["float32:float16", "float16:float64"]},
        {"cast": ["float32:float16", "float16:float8_e5m2"], "fields": "f0"},
    ],
    ids=str,
)
def test_convert_writes_the_cpus_bytes(gpu, tmp_path, to, options):
    if to in ("parquet", "arrow"):
        pytest.importorskip("pyarrow")
    records = frames(80)
    records[9][0].data.flat[:3] = np.nan, 1e-40, -np.inf
    path = write(tmp_path / "a.recordio", records, per_chunk=11)
    written, left = same_conversion(gpu, tmp_path, path, to, **options)
    assert isinstance(written, bytes) and (not left or "records" in options)


def test_convert_from_abs_and_from_weights(gpu, tmp_path):
    absolute = write(tmp_path / "a.recordio", [(LoDTensor(np.ones(5), [[0, 5], [0, 2, 5]]),)] * 20)
    weights = CORPUS / "params" / "json" / "model.pdiparams"
    for path, to, options in [
        (absolute, "jsonl", {"from_abs": True}),
        (weights, "npz", {"cast": ["float32:float16"]}),
    ]:
        assert isinstance(same_conversion(gpu, tmp_path, path, to, **options)[0], bytes)


def test_a_lost_value_gets_the_cpus_error(gpu, tmp_path):
    records = frames(40)
    records[33][0].data[0, 0] = 1e6
    path = write(tmp_path / "a.recordio", records, per_chunk=10)
    error, _ = same_conversion(gpu, tmp_path, path, "recordio", cast=["float32:float16"])
    assert "record 33" in error and "would lose" in error


def test_open_yields_tensors_that_are_on_the_device(gpu):
    paths = [CORPUS / f"{name}.recordio" for name in ("valid/clicks", "dialects/go_gzip")]
    paths += [CORPUS / "valid" / "extreme_values.recordio", CORPUS / "valid" / "deep.recordio"]
    with lodtool.open(paths) as host, lodtool.open(paths, device=gpu.name) as device:
        records = [*device, device[-1], pickle.loads(pickle.dumps(device))[2]]
        assert records == [*host, host[-1], host[2]]
    assert all(is_on(gpu, tensor.data) for record in records for tensor in record)
    assert all(type(level) is np.ndarray for tensor in records[0] for level in tensor.lod)


def test_open_uploads_weights_and_tables(gpu):
    for path in (CORPUS / "params" / "json" / "model.pdiparams", CORPUS / "variables" / "sparse"):
        (record,) = lodtool.open(path, device=gpu.name)
        assert [record] == list(lodtool.open(path))
        assert all(is_on(gpu, v.data if type(v) is LoDTensor else v.values) for v in record)


def test_open_gives_the_records_before_a_fault(gpu):
    def read(device):
        records, path = [], CORPUS / "damaged" / "flipped_bit.recordio"
        with pytest.raises(DataError) as error, lodtool.open(path, device=device) as dataset:
            records.extend(dataset)
        return records, str(error.value)

    assert read(gpu.name) == read("cpu")


def test_float8_is_refused_on_a_device_only(gpu):
    tensor = LoDTensor(np.ones(3, ml_dtypes.float8_e5m2))
    assert lodtool.to(tensor, "cpu") == tensor
    with pytest.raises(UsageError, match="CuPy has no float8_e5m2"):
        lodtool.to(tensor, gpu.name)
    with pytest.raises(UsageError, match="CuPy has no float8"):
        list(lodtool.open(CORPUS / "valid" / "modern_dtypes.recordio", device=gpu.name))


def variables():
    tensor = LoDTensor(np.arange(5, dtype="int8"), [[0, 2, 5]])
    return {"w": tensor, "emb": SelectedRows([7, 3], 10, np.ones((4, 3)))}


def test_broadcast_on_the_cpu_gives_independent_copies():
    given = variables()
    first, second = lodtool.broadcast(given, ["cpu", "cpu"])
    assert first == second == given
    first["w"].data[0], first["w"].lod[0][1], first["emb"].values[:] = 9, 1, 0
    assert first["emb"].index(5, grow=True) == 2
    assert second == given == variables()
    assert lodtool.broadcast({}, ["cpu"]) == [{}] and lodtool.broadcast(given, []) == []


@pytest.mark.parametrize(
    "call",
    [
        lambda: lodtool.to(np.ones(3), "cpu"),
        lambda: lodtool.to(variables()["w"], "gpu"),
        lambda: lodtool.to(variables()["w"], "cuda:-1"),
        lambda: lodtool.broadcast(variables(), "cpu"),
        lambda: lodtool.broadcast([variables()["w"]], ["cpu"]),
        lambda: lodtool.doctor(compare=True, device="cpu"),
    ],
)
def test_wrong_usage(call):
    with pytest.raises(UsageError):
        call()


def test_copies_on_a_device_are_independent_and_can_be_written(gpu, tmp_path):
    first, second = lodtool.broadcast(variables(), [gpu.name, gpu.name])
    again = lodtool.to(first["w"], gpu.name)
    assert is_on(gpu, first["w"].data) and is_on(gpu, first["emb"].values)
    with gpu.active():
        first["w"].data.fill(0)
    assert first["w"] != again and second == variables() and again == variables()["w"]
    assert repr(again) == repr(variables()["w"])
    with lodtool.Writer(tmp_path / "a.recordio") as out:
        out.write([again, LoDTensor(again.data, [[0, 5]])])
    expected = reference.record(variables()["w"], LoDTensor(variables()["w"].data, [[0, 5]]))
    assert reference.read(tmp_path / "a.recordio") == [expected]


@standin_only
def test_broadcast_makes_one_transfer_a_place(gpu):
    many = {number: LoDTensor(np.arange(number)) for number in range(9)}
    cupy.counts.clear()
    zero, one, _ = lodtool.broadcast(many, ["cuda:0", "cuda:1", "cpu"])
    assert (cupy.counts["upload"], cupy.counts["copy"]) == (2, 0)
    cupy.counts.clear()
    moved, _ = lodtool.broadcast(one, ["cuda:0", "cpu"])
    assert cupy.counts == {"copy": 1, "download": 1}
    (mixed,) = lodtool.broadcast({0: many[0], 3: zero[3], 4: one[4]}, ["cuda:1"])
    assert moved == many and mixed == {number: many[number] for number in (0, 3, 4)}
    assert [copy[3].data.device.id for copy in (zero, one, moved, mixed)] == [0, 1, 0, 1]


@standin_only
def test_another_device_does_all_its_own_work(gpu, tmp_path):
    other, path = Gpu(1), write(tmp_path / "a.recordio", frames(30))
    assert not same_reports(other, path, finite=True)[1]
    assert not same_conversion(other, tmp_path, path, "jsonl", cast=["float32:float16"])[1]
    assert all(is_on(other, tensor.data) for (tensor,) in lodtool.open(path, device="cuda:1"))
    with pytest.raises(UsageError, match="cuda:2: this machine has 2 GPUs"):
        lodtool.validate(path, device="cuda:2")


@standin_only
def test_what_does_not_fit_is_halved_and_then_left_to_the_cpu(gpu, tmp_path, monkeypatch):
    for number, size in enumerate([9000] * 6 + [60_000]):
        write(tmp_path / f"{number}.recordio", [(LoDTensor(np.zeros(size)),)])
    paths = sorted(tmp_path.iterdir())
    monkeypatch.setattr(cupy, "memory", 200_000)
    assert not same_reports(gpu, paths[:6])[1]
    assert same_reports(gpu, paths)[1].endswith(
        f" {paths[6].stat().st_size:,} too large for its memory"
    )
    monkeypatch.setattr(cupy, "memory", 1000)
    assert "too large" in same_reports(gpu, paths)[1]


@standin_only
def test_pinned_buffers_are_reused_and_nothing_forks(gpu, tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(cupy.cuda, "alloc_pinned_memory", lambda n: sizes.append(n) or bytearray(n))
    monkeypatch.setattr(gpu, "_lanes", [])
    monkeypatch.setattr(hauls, "MOST_READERS", 1)
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("forked"))
    path = write(tmp_path / "a.recordio", [(LoDTensor(np.zeros(80_000)),)], snappy=False)
    (tmp_path / "a.jsonl").write_text(('{"x": 1' + " " * 5000 + "}\n") * 600)
    assert lodtool.validate([tmp_path / "a.jsonl"], device=gpu.name, jobs=2)[0].records == 600
    assert all(report.valid for report in lodtool.validate([path] * 4, device=gpu.name, jobs=2))
    assert len(sizes) == 1


@standin_only
def test_a_device_failure_is_a_usage_error(gpu, monkeypatch):
    def fail(self):
        raise cupy.CUDARuntimeError("cudaErrorECCUncorrectable")

    monkeypatch.setattr(cupy.Stream, "synchronize", fail)
    with pytest.raises(UsageError, match="cuda:0 failed: cudaErrorECC"):
        lodtool.validate(VALID[0], device="cuda")


@standin_only
def test_the_sanitizers_catch_a_kernel_without_a_bounds_check(gpu, monkeypatch):
    unchecked = kernel_source().replace("!back || back > fill ||", "!back ||")
    monkeypatch.setattr("lodtool.device.gpu.kernel_source", lambda: unchecked)
    reaches_back = reference.sealed(b"snappy\0\1\0\3\0\0\0\0\4\1\1", 1)
    assert not compare.run_both(gpu, "inflate", inputs=[([reaches_back],)]).differences
    with pytest.raises(KernelFault, match="AddressSanitizer"):
        compare.run_both(Gpu(0), "inflate", inputs=[([reaches_back],)])


def test_doctor_compares_and_fails_on_a_difference(gpu, monkeypatch):
    arguments = ["doctor", "--compare", "--device", gpu.name]
    shown = CliRunner().invoke(cli, arguments, standalone_mode=False, catch_exceptions=False)
    assert not shown.return_value and f"{gpu.name}: " in shown.output
    assert shown.output.count("same ") == len(compare.OPERATIONS)
    monkeypatch.setitem(values._NOT_FINITE, "float8_e5m2", 0x7D)
    monkeypatch.setattr("lodtool.ops.doctor.OPERATIONS", ["finite"])
    shown = CliRunner().invoke(cli, arguments, standalone_mode=False, catch_exceptions=False)
    assert shown.return_value and "DIFFERS finite" in shown.output


@standin_only
def test_the_benchmark_reaches_every_kernel(gpu, tmp_path, capsys):
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "gpu.py"))
    benchmark["run"](tmp_path, 100_000, gpu.name, processes=False)
    shown = capsys.readouterr().out
    assert all(f"| {step} |" in shown for step in ["read and upload", "open", *gpu._kernels])
    assert "even" in shown
