#!/usr/bin/env bash
# Installs the Python package from an sdist, by way of a wheel, and from a git URL, and uses each
# away from the checkout. The kernels come from ccache.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/common.sh"
need_for release
need git libhwy-dev
python_for test
# shellcheck source=test/programs/expect.sh
source "$root/test/programs/expect.sh"
unset PYTHONPATH

# It holds what pip's isolation would, and no torch. But it stays in one place while pip's copies of
# the source move, so ccache lets the builds share the binding too.
python_for_building builder
mkdir copies
pip() { TMPDIR=$scratch/copies CCACHE_BASEDIR=$scratch/copies builder/bin/pip "$@"; }
building=(--no-deps --no-build-isolation --no-cache-dir --config-settings build-dir=build/wheel)
export ROWGRAD_CUDA=OFF ROWGRAD_HIP=OFF

# check_install FOLDER
check_install() {
  local package=$scratch/$1/rowgrad
  local -x PYTHONPATH=$scratch/$1
  [[ -e $package/py.typed && -e $package/_core.pyi ]] || fail "the package is not typed"

  succeeds builder/bin/python -m rowgrad --cflags
  prints "^-I$package/include$"

  succeeds ldd "$package"/_core.*.so
  prints "librowgrad.so => $package/"
  prints "libhwy.* => $package/"
  omits 'omp|torch|not found'

  succeeds "$venv/bin/python" "$root/test/packaging/train.py"
  prints "^$package/__init__.py trains$"
  echo "packaging: the Python package works from $1"
}

succeeds env -C "$root" "$scratch/builder/bin/python" -c \
  'import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])' "$scratch"
succeeds pip wheel "${building[@]}" rowgrad-*.tar.gz
succeeds pip install --no-deps --target sdist-and-wheel rowgrad-*.whl
check_install sdist-and-wheel

# A repository of its own has uncommitted changes too.
git init --quiet --bare repository.git
snapshot=(git -C "$root" --git-dir "$scratch/repository.git" --work-tree "$root")
succeeds "${snapshot[@]}" add --all
succeeds "${snapshot[@]}" -c user.name=test -c user.email= -c commit.gpgsign=false commit -m Snapshot
succeeds pip install "${building[@]}" --target git "git+file://$scratch/repository.git"
check_install git
