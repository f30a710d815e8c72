#!/usr/bin/env bash
# Installs the peers and the package, and times them side by side.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

need_for release
python_for compare
install_package

# Every side gets huge pages, and keeps what it frees. Set both empty for each side's defaults.
export THP_MEM_ALLOC_ENABLE=${THP_MEM_ALLOC_ENABLE-1}
export GLIBC_TUNABLES=${GLIBC_TUNABLES-glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736}
[[ -n $THP_MEM_ALLOC_ENABLE ]] || unset THP_MEM_ALLOC_ENABLE
enable_fbgemm_jit
PYTHONPATH=bench exec "$venv/bin/python" -B -m compare "$@"
