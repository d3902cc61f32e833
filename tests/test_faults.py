"""Whatever happens to a real process, the old file survives and nothing half-made is left."""

import os
import pty
import resource
import shutil
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import lodtool
from lodtool.storage.workers import Workers

from . import reference
from .servers import wait_until
from .support import COMMAND, CORPUS, run, sentences

SENTENCES = CORPUS / "valid/sentences.recordio"
CHUNK = reference.chunk([reference.record(*record) for record in sentences(200, longest=400)])
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
FORKS = Workers().may_fork


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").write_bytes(b"precious")
    return tmp_path / "old"


def names(folder):
    return sorted(os.listdir(folder))


def children(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def start_midway(*arguments, folder):
    """Start a command on a pipe, and leave it waiting for more."""
    command = [*COMMAND, *map(str, arguments), "-", "--force", "-j", "2", "--temp-dir", str(folder)]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen(command, **pipes, process_group=0, preexec_fn=_default_signals)
    process.stdin.write(CHUNK * 30)
    process.stdin.flush()
    return process


def _default_signals():
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@linux
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_signals(number, old, tmp_path):
    with start_midway("scan", "-o", old, folder=tmp_path) as process:
        workers = wait_until(lambda: children(process)) if FORKS else []
        # Ctrl-C reaches the whole group.
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        process.wait(30)
        assert process.stderr.read() == b""
    wait_until(lambda: not any(map(is_running, workers)))
    assert old.read_bytes() == b"precious"
    if number == signal.SIGKILL:
        assert [name for name in names(tmp_path) if not name.startswith(".")] == ["old"]
    else:
        assert (process.returncode, names(tmp_path)) == (128 + number, ["old"])


@pytest.mark.skipif(not FORKS, reason="the workers are threads")
def test_a_worker_that_dies(old, tmp_path):
    with start_midway("scan", "-o", old, folder=tmp_path) as process:
        os.kill(int(wait_until(lambda: children(process))[0]), signal.SIGKILL)
        said = process.communicate(CHUNK * 30, timeout=60)[1]
    assert process.returncode == 2 and b"worker process died" in said
    assert (names(tmp_path), old.read_bytes()) == (["old"], b"precious")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_split_leaves_no_shard(number, tmp_path):
    with start_midway(
        "split", "--records", 300, "-o", tmp_path / "parts", folder=tmp_path
    ) as process:
        wait_until(lambda: len(list(tmp_path.glob("parts/.*"))) > 2)
        process.send_signal(number)
        process.wait(30)
    if number == signal.SIGTERM:
        assert not names(tmp_path)
    else:
        assert "no data files" in run("count", tmp_path / "parts", code=1).err


def test_a_split_killed_among_its_renames_leaves_a_gap(tmp_path):
    lodtool.split(SENTENCES, tmp_path, parts=3)
    script = f"""
import os, lodtool
from lodtool.storage import paths
move = paths.move
paths.move = lambda old, new: os._exit(9) if "00001-of" in new else move(old, new)
lodtool.split({str(SENTENCES)!r}, {str(tmp_path)!r}, parts=3, force=True)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert "missing" in run("count", tmp_path, code=1).err


def test_a_full_disk(old, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert (
        "cannot write"
        in run("merge", SENTENCES, "-o", old, "--force", code=2, preexec_fn=limit).err
    )
    run("split", SENTENCES, "--parts", 2, "-o", tmp_path / "parts", code=2, preexec_fn=limit)
    assert (names(tmp_path), old.read_bytes()) == (["old"], b"precious")
    if os.path.exists("/dev/full"):
        assert "No space left" in run("merge", SENTENCES, "-o", "/dev/full", code=2).err


def test_a_read_only_folder(old, tmp_path):
    # Root ignores permissions until it gives up that right.
    wrapper = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if wrapper and not shutil.which("setpriv"):
        pytest.skip("needs setpriv when run as root")
    tmp_path.chmod(0o555)
    command = [*wrapper, *COMMAND, "merge", SENTENCES, "-o", old, "--force"]
    done = subprocess.run(command, capture_output=True)
    tmp_path.chmod(0o755)
    assert done.returncode == 2 and b"Permission denied" in done.stderr
    assert old.read_bytes() == b"precious"


def test_an_input_that_shrinks(tmp_path):
    (tmp_path / "in").write_bytes(CHUNK * 60)
    command = [*COMMAND, "merge", tmp_path / "in", "-o", "-", "-j", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        head = os.read(process.stdout.fileno(), 100)
        os.truncate(tmp_path / "in", len(CHUNK))
        rest, said = process.communicate(timeout=60)
    assert process.returncode == 2 and b"shrank" in said
    run("merge", "-", "-o", tmp_path / "out", stdin=head + rest, code=1)
    assert names(tmp_path) == ["in"]


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("command", ["merge", "repair", "scan"])
def test_an_output_that_is_the_input(command, link, tmp_path):
    shutil.copyfile(SENTENCES, tmp_path / "in")
    link(tmp_path / "in", tmp_path / "out")
    assert (
        "is the input"
        in run(command, tmp_path / "in", "-o", tmp_path / "out", "--force", code=2).err
    )
    assert (tmp_path / "in").read_bytes() == SENTENCES.read_bytes()


def test_redirections_cannot_make_the_input_the_output(tmp_path):
    path = shutil.copyfile(SENTENCES, tmp_path / "in")
    with open(path, "rb") as reading, open(path, "ab") as appending:
        assert (
            subprocess.run(
                [*COMMAND, "merge", "-", "-o", path, "--force"], stdin=reading
            ).returncode
            == 2
        )
        assert (
            subprocess.run([*COMMAND, "merge", path, "-o", "-"], stdout=appending).returncode == 2
        )
    assert path.read_bytes() == SENTENCES.read_bytes()


def test_data_is_synced_before_the_rename_and_keeps_its_mode(old, monkeypatch):
    old.chmod(0o600)
    steps, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: steps.append(os.fstat(fd).st_size))
    monkeypatch.setattr(os, "replace", lambda *paths: (steps.append("rename"), replace(*paths)))
    lodtool.merge(SENTENCES, old, force=True)
    assert steps[:2] == [SENTENCES.stat().st_size, "rename"]
    assert stat.S_IMODE(old.stat().st_mode) == 0o600


def test_devices_and_fifos_are_written_to(tmp_path):
    run("merge", SENTENCES, "-o", os.devnull)
    assert stat.S_ISCHR(os.stat(os.devnull).st_mode)
    os.mkfifo(fifo := tmp_path / "fifo")
    received = []
    reader = threading.Thread(target=lambda: received.append(fifo.read_bytes()))
    reader.start()
    run("merge", SENTENCES, "-o", fifo)
    reader.join()
    assert fifo.is_fifo() and received == [SENTENCES.read_bytes()]


def test_binary_data_is_kept_from_a_terminal():
    ours, theirs = pty.openpty()
    done = subprocess.run(
        [*COMMAND, "merge", SENTENCES, "-o", "-"], stdout=theirs, stderr=subprocess.PIPE
    )
    os.close(ours), os.close(theirs)
    assert done.returncode == 2 and b"terminal" in done.stderr


@pytest.mark.parametrize("command", ["scan", "inspect", "validate"])
def test_a_closed_pipe_ends_the_run_quietly(command):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, command, SENTENCES], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_failure_travels_down_a_pipe(tmp_path):
    printed = run("scan", CORPUS / "damaged/cut_in_payload.recordio", code=1).stdout
    assert "unfinished" in run("write", "-o", tmp_path / "out", stdin=printed, code=1).err
    run("write", "-o", tmp_path / "out", code=1)
    run("count", "-", code=1)
    assert not names(tmp_path)


@pytest.mark.parametrize("command", ["inspect", "validate", "stats"])
def test_names_stay_text(command, tmp_path):
    path = shutil.copyfile(SENTENCES, tmp_path / "\x1b[31m[bold]a")
    printed = run(command, path, "--names", "\x1b[2J[red]x,:smile:").out
    assert "\x1b" not in printed and ("[bold]a" in printed or "[red]x" in printed)


@pytest.mark.parametrize(
    ("command", "name"), [("merge", "a.parquet"), ("shuffle", "a.jsonl"), ("scan", "a.recordio")]
)
def test_an_output_is_not_named_as_another_format(command, name, tmp_path):
    path = CORPUS / "valid/deep.recordio"
    assert "`lodtool convert`" in run(command, path, "-o", tmp_path / name, code=2).err
    assert not names(tmp_path)


def test_errors_say_what_to_try():
    assert "`lodtool repair`" in run("scan", CORPUS / "damaged/flipped_bit.recordio", code=1).err
    assert "repair" not in run("scan", CORPUS / "foreign/mxnet.rec", code=1).err
    assert "Did you mean 'validate'?" in run("validat", code=2).err
