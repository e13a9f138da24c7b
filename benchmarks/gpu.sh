#!/usr/bin/env bash
# Everything that needs a GPU, offline, a step at a time. What a step has done is kept if it runs out of time.
#
#   benchmarks/gpu.sh wheels                 with a network: puts what the GPU's machine may lack in wheels/
#   benchmarks/gpu.sh DATA [OUT [STEP...]]   on that machine. OUT gets results.json and a log for each step
#
#   step        limit   what it does
#   smoke        60 s   loads a tokenizer, which checks its kernels, and captures a graph
#   benchmark   170 s   with each kernel's time, which is what the cost model should be corrected from
#   tests       200 s   the CUDA tests, each named as it ends
#   memcheck     60 s   compute-sanitizer, where it is installed
#   racecheck    60 s   likewise
#
# With no STEP it runs them all, in under ten minutes.
set -uo pipefail
root=$(realpath "$(dirname "$0")/..")
# Earlier references give other ids on some texts, and so would fail tests as if gputok were wrong.
needed=("tokenizers>=0.23.3,<0.24" "sentencepiece>=0.2.3" "cuda-bindings>=12.8" "cuda-pathfinder>=0")
if [[ ${1:-} == wheels ]]; then
  # Add pip's --python-version if the other machine has another Python.
  exec python -m pip download --no-deps --only-binary :all: --dest "$root/wheels" "${@:2}" "${needed[@]}"
fi
data=$(realpath "${1:?give the folder that holds tokenizers/ and corpus/}")
out=$(realpath -m "${2:-$root/benchmarks/results}")
steps=("${@:3}")
[[ ${#steps[@]} -gt 0 ]] || steps=(smoke benchmark tests memcheck racecheck)
cd "$root" && mkdir -p "$out" || exit 1
export HF_HUB_OFFLINE=1 GPUTOK_REQUIRE_CUDA=1 GPUTOK_TEST_DATA=$data GPUTOK_TEST_EFFORT=1 PYTHONUNBUFFERED=1
export PYTHONPATH=$root/wheels/installed${PYTHONPATH:+:$PYTHONPATH}

lacking() {
  python - "${needed[@]:0:3}" <<'END'
import sys
from importlib import metadata
from packaging.requirements import Requirement

for wanted in map(Requirement, sys.argv[1:]):
    found = next(iter(metadata.distributions(name=wanted.name)), None)
    if not found or found.version not in wanted.specifier:
        print(wanted)
END
}

missing=$(lacking) || exit 1
if [[ -n $missing ]]; then
  # shellcheck disable=SC2086
  python -m pip install -q --no-index --no-deps --upgrade --find-links wheels --target wheels/installed \
    $missing $([[ $missing == *cuda-bindings* ]] && echo cuda-pathfinder)
  missing=$(lacking) || exit 1
  [[ -z $missing ]] || { echo "Run 'benchmarks/gpu.sh wheels' first. This machine lacks: $missing"; exit 1; }
fi
python -c "import sys, torch; torch.cuda.is_available() or sys.exit('There is no GPU.')" || exit 1

tests=(python -m pytest -v --tb=short -m cuda)
# Interrupted, pytest still says why tests failed.
within() { timeout --signal INT --kill-after 8 "$@"; }
sanitize() {
  command -v compute-sanitizer >/dev/null || { echo "compute-sanitizer is not installed."; return; }
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 within 60 compute-sanitizer --tool "$1" --error-exitcode 1 \
    "${tests[@]}" tests/backends/cuda/test_boundaries.py -k "size_class or every_length"
}
run() {
  case $1 in
    smoke) within 60 "${tests[@]}" tests/backends/cuda/test_backend.py ;;
    benchmark)
      within 170 python -m benchmarks.gpu "$data" --out "$out" \
        --tokenizers gpt2 qwen3 bert t5 gemma3 llama3 deepseek-v3 llama2 ;;
    tests)
      # shellcheck disable=SC2046
      within 200 "${tests[@]}" $(python -c "import xdist; print('-n 8')" 2>/dev/null) ;;
    memcheck | racecheck) sanitize "$1" ;;
    *) echo "There is no step $1."; return 1 ;;
  esac
}

failed=0
for step in "${steps[@]}"; do
  run "$step" 2>&1 | tee "$out/$step.log"
  status=$?
  echo "gpu.sh: $step ended with status $status, at $SECONDS s." | tee -a "$out/$step.log"
  [[ $status == 0 ]] || failed=1
done
exit $failed
