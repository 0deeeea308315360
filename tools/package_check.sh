#!/usr/bin/env bash
# Installs the committed tree as users would, into clean environments outside the checkout, and runs
# the training example and `python -m torchrand` there: `make package-check`.
#
# Usage: package_check.sh [wheel] [cuda] [pip] [git] [upgrade]
# docs/install.md describes the steps. `cuda` and `pip` need a CUDA toolkit.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
kept=$root/build/package-check # the wheel and its log
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-9.0+PTX}
read -ra torches <<<"${TORCHES:-2.13.0}"
# PyPI's last build for CUDA 12 is torch 2.10, which stands in for the supported ones.
cuda_12_torch=${CUDA_12_TORCH:-2.10.0}
cuda_13_torch=${CUDA_13_TORCH:-2.11.0}
git clone -q "$root" source

environment() {
  rm -rf env
  "$python" -m venv env
  env/bin/pip install -q --no-compile "torch==$1" "${@:2}"
}

train() {
  cp "$root/examples/train.py" .
  env/bin/python train.py
  env/bin/python -m torchrand | tee report
  env/bin/python -c "import pathlib, torchrand; assert (pathlib.Path(torchrand.__file__).parent / 'py.typed').exists()"
}

has_kernels() {
  grep -q "built with CUDA $1" report || { echo "package-check: no CUDA kernels" >&2; exit 1; }
}

wheel() {
  echo "== Building an sdist, and a wheel from it"
  rm -rf "$kept"
  mkdir -p "$kept"
  environment "${torches[0]}" build ninja "setuptools>=77"
  PATH=$work/env/bin:$PATH \
    env/bin/python -m build --no-isolation --outdir "$kept" source >"$kept/log" 2>&1 ||
    { cat "$kept/log"; exit 1; }
  for torch in "${torches[@]}"; do
    echo "== $(basename "$kept"/*.whl) with torch $torch"
    environment "$torch" "$kept"/*.whl
    train
  done
}

beside_cuda() {
  echo "== That wheel beside torch $2, for CUDA $1"
  environment "$2"
  env/bin/pip install -q --no-deps "$kept"/*.whl
  train
  env/bin/python - "$1" <<'END'
import sys, torch, torchrand
assert torch.version.cuda.startswith(f"{sys.argv[1]}."), torch.version.cuda
assert torchrand.info()["cuda"] == "ready", torchrand.info()["cuda"]
print("The CUDA library is loaded.")
END
}

pip_install() {
  echo "== pip install ., which builds in isolation against the newest torch"
  environment "${torches[0]}" ./source
  train
  has_kernels ""
}

git_url() {
  for torch in "${torches[@]}"; do
    echo "== pip install git+file:// beside torch $torch, with no toolkit but PyPI's"
    TORCHRAND_CUDA=pypi CUDA_HOME=/nonexistent environment "$torch" "git+file://$root"
    train
    has_kernels 13
  done
}

upgrade() {
  echo "== 0.1.0 stores a run, and the wheel takes its place"
  git -C source worktree add -q --detach ../released 54a74eb
  environment "${torches[0]}" ninja "setuptools>=77"
  PATH=$work/env/bin:$PATH TORCHRAND_CUDA=0 env/bin/pip install -q --no-build-isolation ./released
  cp "$root/tools/upgrade_check.py" .
  env/bin/python upgrade_check.py store run.pt
  env/bin/pip install -q --upgrade "$kept"/*.whl
  env/bin/python upgrade_check.py resume run.pt
  echo "== The examples of 0.1.0, and the code in its docs"
  for example in train vae; do env/bin/python "released/examples/$example.py"; done
  for page in released/README.md released/docs/*.md; do
    sed -n '/^```python$/,/^```$/{/^```/!p}' "$page" | env/bin/python -
  done
}

for step in ${*:-wheel cuda pip git upgrade}; do
  case $step in
    wheel) wheel ;;
    cuda)
      beside_cuda 12 "$cuda_12_torch"
      beside_cuda 13 "$cuda_13_torch"
      ;;
    pip) pip_install ;;
    git) git_url ;;
    upgrade) upgrade ;;
    *) echo "package-check: no step named $step" >&2; exit 2 ;;
  esac
done
