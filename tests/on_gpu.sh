#!/bin/sh
# Everything that needs a real GPU: the tests, the kernels under compute-sanitizer, the benchmark.
# Usage: tests/on_gpu.sh [cuda:N [options of benchmarks/gpu.py]]
set -eu
cd "$(dirname "$0")/.."
export LODTOOL_TEST_DEVICE="${1:-cuda:0}"
[ $# -eq 0 ] || shift

python -m lodtool doctor --compare --device "$LODTOOL_TEST_DEVICE"
command -v compute-sanitizer > /dev/null || {
    echo "compute-sanitizer, from the CUDA toolkit, is not on PATH" >&2
    exit 2
}
python -m pytest -q tests/test_gpu.py
LODTOOL_TEST_UNPOOLED=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
    python -m pytest -q tests/test_gpu.py -k "twin or snappy_element or outside or on_the_corpus"
python benchmarks/gpu.py --device "$LODTOOL_TEST_DEVICE" "$@"
