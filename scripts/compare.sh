#!/usr/bin/env bash
# Installs the peers and the package, and times them side by side.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

if [[ " $* " != *" --device"* ]] && has_nvidia_gpu; then
  set -- --device=cuda "$@"
fi

need_for release
python_for compare
if [[ " $* " =~ \ --device[\ =]cuda\  ]]; then python_for_cuda; fi
install_package

if [[ " $* " != *" --defaults "* ]]; then
  # Every side gets huge pages, and keeps what it frees.
  export THP_MEM_ALLOC_ENABLE=1
  export GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736
  enable_fbgemm_jit
fi
PYTHONPATH=bench:examples exec "$venv/bin/python" -B -m compare "$@"
