#!/usr/bin/env bash
# Installs the committed tree as users would, into clean environments outside the checkout, and runs
# the training example and `python -m torchrand` there: `make package-check`.
#
# Usage: package_check.sh [wheel] [pythons] [cuda] [pip] [git] [upgrade]
# docs/development/releasing.md describes the steps. `cuda` and `pip` need a CUDA toolkit.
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

# Makes `env` an environment with this torch, no torchrand, and whatever else is named.
environment() {
  [[ -d torch-$1 ]] || "$python" -m venv "torch-$1"
  ln -sfn "torch-$1" env
  env/bin/pip uninstall -qy torchrand 2>/dev/null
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
  "$python" -m venv builder
  builder/bin/pip install -q --no-compile torch==2.13.0 build ninja "setuptools>=77" auditwheel patchelf
  {
    PATH=$work/builder/bin:$PATH python -m build --no-isolation --outdir built source &&
      PATH=$work/builder/bin:$PATH auditwheel repair --exclude "libtorch*" --exclude "libc10*" \
        --wheel-dir "$kept" built/*.whl
  } >"$kept/log" 2>&1 || { cat "$kept/log"; exit 1; }
  cp built/*.tar.gz "$kept"
  for torch in "${torches[@]}"; do
    echo "== $(basename "$kept"/*.whl) with torch $torch, and no compiler"
    environment "$torch"
    PATH=/nonexistent env/bin/pip install -q "$kept"/*.whl
    train
  done
}

# Python's newer headers have macros that are wrong for the older Pythons that one wheel serves.
pythons() {
  echo "== A wheel that is built on Python 3.12, and run on 3.10"
  for version in 3.12 3.10; do
    micromamba create -qy -p "$work/python-$version" -c conda-forge "python=$version" >/dev/null
    "python-$version/bin/python" -m venv "on-$version"
    "on-$version/bin/pip" install -q --no-compile "torch==${torches[0]}" ninja "setuptools>=77"
  done
  PATH=$work/on-3.12/bin:$PATH TORCHRAND_CUDA=0 \
    pip wheel -q --no-deps --no-build-isolation --wheel-dir newer ./source
  on-3.10/bin/pip install -q --no-deps newer/*.whl
  on-3.10/bin/python -m torchrand
  on-3.10/bin/python "$root/tools/reference_check.py"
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
  for torch in "${torches[@]}"; do
    echo "== pip install . beside torch $torch, which builds in isolation against the newest"
    environment "$torch" ./source
    train
    has_kernels ""
  done
}

git_url() {
  for torch in "${torches[@]}"; do
    echo "== pip install git+file:// beside torch $torch, with no toolkit but PyPI's"
    TORCHRAND_CUDA=pypi CUDA_HOME=/nonexistent PIP_CACHE_DIR=$work/cache \
      environment "$torch" "git+file://$work/source@$(git -C source rev-parse HEAD)"
    train
    has_kernels 13
  done
}

upgrade_from() {
  git -C source worktree add -q --detach "../$1" "$2"
  environment 2.13.0 ninja "setuptools>=77"
  PATH=$work/env/bin:$PATH TORCHRAND_CUDA=0 \
    env/bin/pip wheel -q --no-deps --no-build-isolation --wheel-dir "$1/built" "./$1"
  cp "$root/tools/upgrade_check.py" .
  for torch in "${torches[@]}"; do
    echo "== $1 stores a run beside torch $torch, and the wheel takes its place"
    environment "$torch" "$1"/built/*.whl transformers accelerate lightning
    env/bin/python upgrade_check.py store run.pt
    env/bin/pip install -q --upgrade "$kept"/*.whl
    env/bin/python upgrade_check.py resume run.pt
  done
  echo "== The examples of $1, and the code in its docs"
  for example in "$1"/examples/*.py; do
    case $example in
      */fine_tune.py) env/bin/python "$example" --steps 1 --length 256 ;;
      */bfloat16_adamw.py | */zeroth_order.py) env/bin/python "$example" --steps 4 ;;
      */sharded_init.py) env/bin/python -m torch.distributed.run --nproc-per-node=4 "$example" ;;
      *) env/bin/python "$example" ;;
    esac
  done
  for page in "$1"/README.md $(find "$1/docs" -name "*.md" -not -path "*/development/*"); do
    sed -n '/^```python$/,/^```$/{/^```/!p}' "$page" | env/bin/python -
  done
}

for step in ${*:-wheel pythons cuda pip git upgrade}; do
  case $step in
    wheel) wheel ;;
    pythons) pythons ;;
    cuda)
      beside_cuda 12 "$cuda_12_torch"
      beside_cuda 13 "$cuda_13_torch"
      ;;
    pip) pip_install ;;
    git) git_url ;;
    upgrade)
      upgrade_from 0.1.0 54a74eb
      upgrade_from 0.2.0 33ff9d3
      upgrade_from 0.3.0 4f069dd
      ;;
    *) echo "package-check: no step named $step" >&2; exit 2 ;;
  esac
done
