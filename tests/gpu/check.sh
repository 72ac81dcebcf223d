#!/usr/bin/env bash
# Builds, tests and benchmarks the CUDA back end on a machine with a GPU, in the current Python environment.
# It fetches nothing: docs/cuda.md lists what must be installed.
set -euo pipefail
cd "$(dirname "$0")/../.."

python -m pip install --no-index --no-build-isolation --no-deps --ignore-requires-python \
  -C cmake.define.CONVOLT_CUDA=ON .
python -c "import convolt.backends.cuda as cuda; cuda.extension(); print(cuda.summary())"  # or the tests would skip
python -m pytest -rs tests/gpu -k on_a_gpu

# Without its pool, PyTorch gives each array an allocation whose ends the sanitizer knows.
for tool in memcheck racecheck synccheck; do
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 PYTHONPATH=tests/gpu compute-sanitizer --tool "$tool" --error-exitcode 1 \
    python -m pytest -q -p on_device --library=torch tests/gpu/device_kernels.py
done

python -m convolt bench --device cuda "$@"
