#!/usr/bin/env bash
# How the scripts find the CUDA toolkit, whichever way a machine offers nvcc.
# shellcheck source=test/programs/expect.sh
source "$(dirname "${BASH_SOURCE[0]}")/expect.sh"

find_toolkit() { "$root/scripts/cuda-toolkit.sh" "$@"; }

need_toolkit() {
  command -v nvcc >/dev/null || skip "nvcc is not on the PATH"
  toolkit=$(find_toolkit nvcc)
  [[ -x $toolkit/bin/nvcc && -d $toolkit/nvvm ]] || skip "$toolkit is not laid out as NVIDIA's is"
  mkdir bin build
}

test_is_found_through_a_wrapper() {
  need_toolkit
  mock bin/nvcc "exec '$toolkit/bin/nvcc' \"\$@\""
  succeeds find_toolkit "$scratch/bin/nvcc"
  prints "^$toolkit$"

  echo "CMAKE_CUDA_COMPILER:STRING=$scratch/bin/nvcc" >build/CMakeCache.txt
  succeeds find_toolkit build
  prints "^$toolkit$"
}

test_is_found_through_a_link() {
  need_toolkit
  ln -s "$toolkit/bin/nvcc" bin/nvcc
  succeeds find_toolkit "$scratch/bin/nvcc"
  prints "^$toolkit$"
}

test_is_found_through_ccache() {
  need_toolkit
  command -v ccache >/dev/null || skip "ccache is not installed"
  ln -s "$(command -v ccache)" bin/nvcc
  PATH=$scratch/bin:$PATH CCACHE_DIR=$scratch/cache succeeds find_toolkit nvcc
  prints "^$toolkit$"
}

test_another_program_is_refused() {
  refuses "no CUDA toolkit through '/bin/true'" find_toolkit /bin/true
  refuses "no CUDA toolkit through '/no/such/nvcc'" find_toolkit /no/such/nvcc
}

"$2"
