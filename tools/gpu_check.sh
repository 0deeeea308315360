#!/usr/bin/env bash
# Builds, tests and benchmarks on a GPU, with the Python at hand. It needs torch, ninja, pytest and
# a CUDA toolkit, and no network. Usage: gpu_check.sh [STEP...]. docs/development/cuda.md describes the steps.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD:$PWD/tools:$PWD/build_support
steps=(build test test-compiled bandwidth functions layouts calls attention
  train-{eager,compiled,reduce-overhead,captured,captured-compiled} sanitize)
compiling="compil or test_operators" # the tests that go through torch's compiler

# Python is interrupted before ten minutes have passed, so that it can still print what it has.
limited() {
  local status=0
  timeout --foreground --signal INT --kill-after 20 540 "$python" "$@" || status=$?
  if ((status == 124)); then echo "gpu-check: interrupted after nine minutes"; fi
  return $status
}

build() {
  TORCHRAND_CUDA=1 "$python" setup.py -q build_ext --inplace
}

tests() {
  local workers=()
  if "$python" -c "import xdist" 2>/dev/null; then workers=(-n 6); fi
  OMP_NUM_THREADS=2 limited -m pytest -q -m cuda -k "$1" --tb=short "${workers[@]}"
}

sanitize() {
  if ! command -v compute-sanitizer >/dev/null; then
    echo "skipped: compute-sanitizer is not installed"
    return
  fi
  local status=0
  mkdir -p build
  # Without torch's cache, every tensor is an allocation with its own bounds.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 timeout 240 \
    compute-sanitizer --error-exitcode 1 --report-api-errors no \
    "$python" -m pytest -q -m cuda tests/stream/test_same_bits.py tests/functions/test_choosing.py \
    -k "(layout and float32) or window or own_key or same_bits_everywhere" >build/sanitizer.log 2>&1 ||
    status=$?
  if grep -q "Device not supported" build/sanitizer.log; then
    echo "skipped: compute-sanitizer does not support this device"
    return
  fi
  tail -n 30 build/sanitizer.log
  return $status
}

run() {
  case $1 in
    build | sanitize) "$1" ;;
    test) tests "not ($compiling)" ;;
    test-compiled) tests "$compiling" ;;
    train-*) limited benchmarks/training.py "${1#train-}" ;;
    *) limited benchmarks/gpu.py "$1" ;;
  esac
}

(($#)) || set -- "${steps[@]}"
for step; do
  if [[ " ${steps[*]} " != *" $step "* ]]; then
    echo "gpu-check: no step named $step. The steps are: ${steps[*]}" >&2
    exit 2
  fi
done
if ! "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then
  echo "gpu-check: $python has no torch that sees a GPU" >&2
  exit 1
fi
failed=()
for step; do
  echo "== $step (at $SECONDS s)"
  run "$step" || failed+=("$step")
  [[ ${failed[*]} != build ]] || break
done
echo "== done at $SECONDS s; failed: ${failed[*]:-nothing}"
[[ -z ${failed[*]} ]]
