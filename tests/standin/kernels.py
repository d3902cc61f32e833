"""Builds CUDA source for the host under ASan and UBSan, and runs its kernels in a subprocess."""

import re
import struct
import subprocess
import threading
from pathlib import Path

import numpy as np

FLAGS = "-std=c++17 -O1 -g -Wall -Werror -Wno-parentheses -fno-strict-aliasing"
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
TYPES = {"u8": np.uint8, "u32": np.uint32, "i64": np.int64}


class KernelFault(AssertionError):
    """What would be a device fault or silent corruption on a GPU."""


class Program:
    def __init__(self, source, folder):
        self.signatures = {
            name: re.findall(r"(const )?(\w+)(\*?) \w+", parameters)
            for name, parameters in re.findall(r"^KERNEL (\w+)\((.*?)\)", source, re.M | re.S)
        }
        cases = (f"case {at}: run({name}); break;\n" for at, name in enumerate(self.signatures))
        (folder / "dispatch.inc").write_text("".join(cases))
        (folder / "kernels.cu").write_text(source)
        main, binary = Path(__file__).with_name("host.cpp"), folder / "kernels"
        command = ["g++", *FLAGS.split(), *SANITIZERS.split(), "-I", folder, main, "-o", binary]
        subprocess.run(command, check=True)
        self._binary, self._process, self._lock = binary, None, threading.Lock()

    def close(self):
        """Returns what the sanitizers have said."""
        process, self._process = self._process, None
        return process.communicate()[1].decode() if process else ""

    def run(self, name, grid, block, arguments):
        """Arrays are NumPy's, and those that the kernel may write to are updated."""
        request, outputs = [struct.pack("3q", list(self.signatures).index(name), grid, block)], []
        for (const, kind, pointer), value in zip(self.signatures[name], arguments, strict=True):
            # CuPy checks none of this: the kernel would just read nonsense.
            assert isinstance(value, np.ndarray) == bool(pointer), (name, kind, value)
            assert value.dtype == TYPES[kind], (name, kind, value.dtype)
            if pointer:
                assert value.flags.c_contiguous, name
                request.append(struct.pack("q", value.nbytes))
                outputs += [] if const else [value]
            request.append(value.tobytes())
        with self._lock:
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            environment = {"ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=8"}
            self._process = self._process or subprocess.Popen(
                self._binary, env=environment, **pipes
            )
            self._process.stdin.write(b"".join(request))
            self._process.stdin.flush()
            for output in outputs:
                self._process.stdout.readinto(output.reshape(-1).view(np.uint8))
            if self._process.stdout.read(1) != b".":
                raise KernelFault(f"{name}: {self.close()}")
