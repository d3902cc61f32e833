"""Times the GPU path beside the CPU's, on one machine, and prints the results as Markdown.

    python benchmarks/gpu.py --gib 4

The datasets are written to a temporary folder and read from the page cache. Each figure is the
best of several runs. Rates are of decoded bytes, but for the upload's, which is of stored bytes.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

import lodtool
from lodtool import LoDTensor
from lodtool.device.places import open_place
from lodtool.formats.hauls import hauls
from lodtool.formats.inputs import Inputs
from lodtool.formats.reader import LARGE_SPAN
from lodtool.formats.screen_check import Checker

REPEATS = 3
BREAK_EVEN_SHARES = (1 / 256, 1 / 64, 1 / 16, 1 / 4, 1)


def words(rng, count, longest):
    lengths = rng.integers(5, longest, count)
    ids = np.minimum(rng.zipf(1.2, (lengths.sum(), 1)), 50_000)
    return [LoDTensor.from_lengths(ids, [lengths]), rng.integers(2, size=(count, 1))]


def frames(rng):
    lengths = rng.integers(50, 400, 2)
    return [LoDTensor.from_lengths(rng.standard_normal((lengths.sum(), 80), "float32"), [lengths])]


WORKLOADS = {
    "batches of word ids": partial(words, count=32, longest=400),
    "single sentences": partial(words, count=1, longest=60),
    "incompressible floats": frames,
}


def build(path, make, size):
    """Write about `size` decoded bytes by repeating a stretch of chunks. Returns the true size."""
    rng, stretch = np.random.default_rng(0), 0
    with lodtool.Writer(path) as out:
        while stretch < min(size, 8 << 20):
            record = make(rng)
            out.write(record)
            stretch += record[0].data.nbytes
    with lodtool.open(path) as dataset:
        stretch = sum(map(len, dataset.raw()))
    stored, times = path.read_bytes(), max(round(size / stretch), 1)
    with path.open("wb") as file:
        file.writelines([stored] * times)
    return stretch * times


def best(work, repeats=REPEATS):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def refuse_fallback(note):
    sys.exit(f"this would not time the GPU: {note}")


def validate(path, device, **options):
    (report,) = lodtool.validate(path, device=device, notify=refuse_fallback, **options)
    assert report.valid, report


def convert(path, device):
    casts, output = ["float32:float16", "int64:int32"], path.with_suffix(".out")
    options = {"to": "recordio", "cast": casts, "compression": "none", "force": True}
    lodtool.convert(path, output, device=device, notify=refuse_fallback, **options)
    output.unlink()


def read(path, device):
    with lodtool.open(path, device=device, notify=refuse_fallback) as dataset:
        for _ in dataset.blocks():
            pass


TASKS = {
    "validate": validate,
    "validate --finite": partial(validate, finite=True),
    "convert --cast": convert,
    "open": read,
}


def command(path, device):
    arguments = [sys.executable, "-m", "lodtool", "validate", path, "--device", device]
    subprocess.run(arguments, check=True, capture_output=True)


def upload(gpu, path):
    with Inputs(path) as inputs:
        for _ in hauls(gpu, inputs.plan(LARGE_SPAN), Checker.haul_bytes, inputs.workers.jobs):
            pass


@contextmanager
def timing_kernels(gpu):
    """Wait for each kernel, which the real pipeline does not, and add up its seconds."""
    seconds, launch = Counter(), gpu.launch

    def timed(name, *arguments):
        gpu.finish()
        seconds[name] += best(lambda: (launch(name, *arguments), gpu.finish()), 1)

    gpu.launch = timed
    try:
        yield seconds
    finally:
        del gpu.launch


def table(title, headers, rows):
    print(f"\n## {title}\n")
    for row in (headers, ["---"] * len(headers), *rows):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def break_even(title, sizes, cpu, gpu):
    rows = list(zip(sizes, cpu, gpu, strict=True))
    table(
        title, ["decoded GB", "CPU, s", "GPU, s"], [(size / 1e9, *times) for size, *times in rows]
    )
    lost = max((size for size, on_cpu, on_gpu in rows if on_cpu <= on_gpu), default=0)
    won = min((size for size in sizes if size > lost), default=None)
    if won:
        print(f"\nThe GPU breaks even between {lost / 1e9:.3g} and {won / 1e9:.3g} GB.")
    else:
        print("\nThe GPU does not break even at any of these sizes.")


def run(folder, size, device, processes=True):
    paths = {name: folder / f"{number}.recordio" for number, name in enumerate(WORKLOADS)}
    decoded = {name: build(paths[name], make, size) for name, make in WORKLOADS.items()}
    steps = [folder / f"step-{number}.recordio" for number in range(len(BREAK_EVEN_SHARES))]
    first = WORKLOADS["batches of word ids"]
    sizes = [
        build(p, first, size * share) for p, share in zip(steps, BREAK_EVEN_SHARES, strict=True)
    ]

    def times(place):
        whole = {(w, t): best(partial(TASKS[t], paths[w], place)) for w in paths for t in TASKS}
        return whole, [best(partial(validate, path, place)) for path in steps]

    # The CPU goes first, while this process has no CUDA context and so forks as a user's would.
    cpu, cpu_steps = times("cpu")
    start_up = best(partial(open_place, device), 1)
    gpu, machine = open_place(device), lodtool.doctor()
    card = machine.cuda.cards[gpu.number]
    print(f"# {card.name}, CUDA {machine.cuda.runtime}, beside {machine.cores} cores")
    print(f"\nStart-up (CuPy, the context and the cached kernels): {start_up:.3g} s.")
    on_gpu, gpu_steps = times(device)
    rows = [
        (w, t, decoded[w] / cpu[w, t] / 1e9, decoded[w] / seconds / 1e9, cpu[w, t] / seconds)
        for (w, t), seconds in on_gpu.items()
    ]
    table("Whole runs, warm", ["data", "task", "CPU, GB/s", "GPU, GB/s", "times as fast"], rows)

    rows = []
    for name, path in paths.items():
        seconds = best(partial(upload, gpu, path))
        rows.append((name, "read and upload", seconds, path.stat().st_size / seconds / 1e9))
        with timing_kernels(gpu) as kernels:
            validate(path, device, finite=True)
        rows += [(name, k, s, decoded[name] / s / 1e9) for k, s in kernels.items()]
    table("Steps of validate --finite", ["data", "step", "seconds", "GB/s"], rows)

    break_even("validate, warm", sizes, cpu_steps, gpu_steps)
    if processes:
        cold = (
            [best(partial(command, path, place)) for path in steps] for place in ("cpu", device)
        )
        break_even("lodtool validate, with start-up", sizes, *cold)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gib", type=float, default=4, help="decoded GiB a dataset (default 4)")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--temp-dir", help="needs room for about four times --gib")
    given = parser.parse_args()
    probe = [sys.executable, "-c", "import sys, lodtool; lodtool.broadcast({}, sys.argv[1:])"]
    if subprocess.run([*probe, given.device], capture_output=True).returncode:
        parser.exit(2, f"{given.device} is not usable; `lodtool doctor` says why\n")
    with tempfile.TemporaryDirectory(dir=given.temp_dir) as temporary:
        run(Path(temporary), given.gib * 2**30, given.device)
