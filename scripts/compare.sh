#!/usr/bin/env bash
# Times the package beside its peers. It installs them, or without a network takes those that are here.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

# Instructions are counted on the CPU, also where there is a GPU.
if [[ " $* " != *" --device"* && $* != --instructions ]] && has_nvidia_gpu; then
  set -- --device=cuda "$@"
fi

if [[ " $* " =~ \ --device[\ =]cuda\  ]]; then on_gpu=true; else on_gpu=false; fi

is_offline() {
  python3 -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' 2>/dev/null &&
    ! timeout 20 python3 -m pip index versions --retries 0 --timeout 5 torch &>/dev/null
}

# With python3's own build tools, into a folder apart from its packages.
build_offline() {
  local folder=build/wheel-offline settings=()
  # The CPU kernels take longest to compile.
  if $on_gpu; then settings=(-DROWGRAD_HIGHWAY=OFF) folder+=-cuda; fi
  ! is_emulated || folder+=-emulated
  say "offline, so with the packages of $(command -v python3); building in $folder"
  CMAKE_ARGS="${settings[*]} ${CMAKE_ARGS:-} ${EMUGPU_CMAKE_ARGS:-}" python3 -m pip install --quiet \
    --no-index --no-deps --no-build-isolation --config-settings "build-dir=$folder" \
    --upgrade --target "$folder/site" . >&2
  export PYTHONPATH=$root/$folder/site${PYTHONPATH:+:$PYTHONPATH}
}

if [[ " $* " == *" --offline "* ]] || is_offline; then
  build_offline
  python=python3 venv=$(python3 -c 'import sys; print(sys.prefix)')
else
  need_for release
  python_for compare
  if $on_gpu; then python_for_cuda; fi
  install_package
  python=$venv/bin/python PYTHONPATH=''
fi

if [[ " $* " != *" --defaults "* ]]; then
  # Every side gets huge pages, and keeps what it frees.
  export THP_MEM_ALLOC_ENABLE=1
  export GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736
  if ! $on_gpu && [[ -x $venv/bin/python ]]; then enable_fbgemm_jit; fi
fi
! is_emulated || say "the times below are those of emulating, and say nothing of a GPU"
export PYTHONPATH=bench:.${PYTHONPATH:+:$PYTHONPATH}
if [[ $* == --instructions ]]; then
  need valgrind
  mkdir -p build/callgrind
  exec valgrind --quiet --tool=callgrind --instr-atstart=no \
    --callgrind-out-file=build/callgrind/dump "$python" -B -u -m compare.instructions build/callgrind
fi
exec "$python" -B -u -m compare "$@"
