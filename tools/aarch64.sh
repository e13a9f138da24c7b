#!/usr/bin/env bash
# Runs tests on an emulated 64-bit ARM CPU, as GH200 and GB200 hosts have. Python, torch, llvmlite and the
# reference libraries are all ARM builds, so the kernels are compiled, loaded and run as they would be there.
# It shows that the results are right, and nothing about speed. It needs qemu-user, micromamba and uv.
#
#     tools/aarch64.sh FOLDER [pytest's arguments]     FOLDER keeps the environment, about 1 GB
set -euo pipefail
work=$(realpath -m "$1")
shift
cd "$(dirname "$0")/.."

if [ ! -d "$work/packages" ]; then
  CONDA_OVERRIDE_GLIBC=2.28 micromamba create -qy -p "$work/python" -c conda-forge --platform linux-aarch64 \
    python=3.11 sysroot_linux-aarch64=2.28 libstdcxx
  # torch 2.6 is the lowest that gputok takes, and its ARM wheel has no CUDA libraries.
  uv pip install -q --target "$work/packages" --python-version 3.11 --python-platform aarch64-manylinux_2_28 \
    -r pyproject.toml torch==2.6.0 pytest "tokenizers==0.23.*" tiktoken
fi

[ $# -gt 0 ] || set -- tests/runtime/test_frontend.py tests/conformance/test_random_pipelines.py -k "not simulated"
GPUTOK_CACHE=$work/cache PYTHONPATH=$PWD:$work/packages \
  qemu-aarch64 -cpu neoverse-n1 -L "$work/python/aarch64-conda-linux-gnu/sysroot" \
  -E LD_LIBRARY_PATH="$work/python/lib" "$work/python/bin/python3.11" -m pytest -q -p no:cacheprovider "$@"
