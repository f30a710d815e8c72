#!/usr/bin/env bash
# Installs the peers and the package, and times them side by side.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

group=compare
if [[ " $* " != *" --device"* ]] && nvidia-smi --list-gpus &>/dev/null; then
  set -- --device=cuda "$@"
fi
if [[ " $* " =~ \ --device[\ =]cuda\  ]]; then
  # FBGEMM's two builds cannot share an environment.
  group=compare-cuda venv=$venv-cuda
fi

need_for release
python_for "$group"
install_package

if [[ " $* " != *" --defaults "* ]]; then
  # Every side gets huge pages, and keeps what it frees.
  export THP_MEM_ALLOC_ENABLE=1
  export GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736
  enable_fbgemm_jit
fi
PYTHONPATH=bench:examples exec "$venv/bin/python" -B -m compare "$@"
