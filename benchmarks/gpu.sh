#!/usr/bin/env bash
# Everything that needs a GPU, offline: the CUDA tests, compute-sanitizer where it is installed,
# then the benchmark with each kernel's time, which is what the cost model should be corrected from.
# The time limits add up to under eight minutes.
#   benchmarks/gpu.sh DATA [OUT]
set -uo pipefail
data=$(realpath "${1:?give the folder that holds tokenizers/ and corpus/}")
out=$(realpath -m "${2:-$(dirname "$0")/results}")
cd "$(dirname "$0")/.." || exit 1
export HF_HUB_OFFLINE=1 GPUTOK_REQUIRE_CUDA=1 GPUTOK_TEST_DATA=$data GPUTOK_TEST_EFFORT=1
python -c "import sys, torch; torch.cuda.is_available() or sys.exit('There is no GPU.')" || exit 1

failed=0
workers=$(python -c "import xdist; print('-n 8')" 2>/dev/null)
# shellcheck disable=SC2086
timeout 240 python -m pytest -q -m cuda $workers || failed=1
if command -v compute-sanitizer >/dev/null; then
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 timeout 80 compute-sanitizer --error-exitcode 1 \
    python -m pytest -q -m cuda tests/backends/cuda/test_boundaries.py -k "size_class or every_length" || failed=1
else
  echo "compute-sanitizer is not installed."
fi
timeout 150 python -m benchmarks "$data" --only gpu \
  --tokenizers gpt2 llama3 qwen3 deepseek-v3 bert gemma3 llama2 t5 --threads "$(nproc)" --out "$out" || failed=1
exit $failed
