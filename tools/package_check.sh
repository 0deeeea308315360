#!/usr/bin/env bash
# Installs the committed tree as users would, into clean environments outside the checkout, and runs
# the training example there: `make package-check`.
#
# Usage: package_check.sh [wheel] [git]
# One wheel, built from the sdist, is tried with each torch in TORCHES.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export TORCHRAND_CUDA=${TORCHRAND_CUDA:-0}
read -ra torches <<<"${TORCHES:-2.13.0}"

environment() {
  rm -rf env
  "$python" -m venv env
  env/bin/pip install -q --no-compile "torch==$1" "${@:2}"
}

train() {
  cp "$root/examples/train.py" .
  env/bin/python train.py
  env/bin/python -c "import pathlib, torchrand; assert (pathlib.Path(torchrand.__file__).parent / 'py.typed').exists()"
}

wheel() {
  echo "== Building an sdist, and a wheel from it"
  git clone -q "$root" source
  environment "${torches[0]}" build ninja "setuptools>=77"
  PATH=$work/env/bin:$PATH env/bin/python -m build --no-isolation --outdir dist source >build.log 2>&1 ||
    { cat build.log; exit 1; }
  for torch in "${torches[@]}"; do
    echo "== $(basename dist/*.whl) with torch $torch"
    environment "$torch" dist/*.whl
    train
  done
}

git_url() {
  echo "== pip install git+file://, which builds against the newest torch"
  environment "${torches[0]}" "git+file://$root"
  train
}

for step in ${*:-wheel git}; do
  case $step in
    wheel) wheel ;;
    git) git_url ;;
    *) echo "package-check: no step named $step" >&2; exit 2 ;;
  esac
done
