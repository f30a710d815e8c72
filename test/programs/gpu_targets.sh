#!/usr/bin/env bash
# The list of GPU targets, and how names resolve against it.
# shellcheck source=test/programs/expect.sh
source "$(dirname "${BASH_SOURCE[0]}")/expect.sh"

resolve() { cmake -DTARGETS="$*" -P "$root/cmake/GpuTargets.cmake"; }

# Stands in for a vendor's program that lists GPUs: fake NAME STATUS LINES...
fake() {
  mock "bin/$1" "printf '%s\\n' ${*:3}; exit $2"
  PATH=$scratch/bin:$PATH
}

test_the_manual_lists_the_known_targets() {
  succeeds "$root/run" gpu-build --list
  prints '^sm_90$'
  # shellcheck disable=SC2016 # the backticks are Markdown's
  sed -n '/^## Targets$/,/^## /s/^| `\(\(sm_\|gfx\)[^`]*\)` |.*/\1/p' "$root/docs/gpu.md" >manual
  diff manual - <<<"$output" || fail "docs/gpu.md and cmake/GpuTargets.cmake list different targets"
}

test_names_resolve_once_each() {
  succeeds resolve 'gfx942,sm_90;gfx942 sm_80'
  prints '^gfx942 sm_90 sm_80$'
}

test_an_unknown_target_gets_the_list() {
  refuses "Unknown GPU target 'sm_91'" "$root/run" gpu-build sm_90 sm_91
  prints "$(resolve all)"
  refuses "Unknown GPU target 'gfx'" cmake -S "$root" -B build -DROWGRAD_HIP=ON \
    -DROWGRAD_GPU_TARGETS=gfx
  prints "$(resolve all)"
}

test_another_rocm_is_skipped_where_it_cannot_be_had() {
  refuses '--rocm needs a suite' "$root/run" gpu-build --rocm
  refuses '--clang goes with --rocm' "$root/run" gpu-build --clang 19
  refuses '--rocm takes only gfx' "$root/run" gpu-build --rocm sid sm_90
  fake apt-get 100
  fake sudo 1
  local status=0
  output=$("$root/run" gpu-build --rocm nowhere 2>&1) || status=$?
  ((status == 77)) || fail "it ended with status $status"
  prints '^run: skipped: '
}

test_a_back_end_needs_a_target_of_its_own() {
  refuses 'ROWGRAD_CUDA is on' cmake -S "$root" -B build -DROWGRAD_CUDA=ON \
    -DROWGRAD_GPU_TARGETS=gfx942
}

test_native_takes_every_gpu_known_or_not() {
  fake nvidia-smi 0 9.0 9.0 12.1
  fake rocm_agent_enumerator 0 gfx000 gfx90a:xnack- gfx1101 gfx11-generic
  succeeds resolve native
  prints '^sm_90 sm_121 gfx90a gfx1101$'
}

test_native_asks_amdgpu_arch_where_the_enumerator_fails() {
  fake nvidia-smi 9
  fake rocm_agent_enumerator 127 gfx900
  fake amdgpu-arch 0 gfx942
  succeeds resolve native
  prints '^gfx942$'
}

test_native_without_a_gpu_gets_the_list() {
  fake nvidia-smi 9 failed-with-driver-580.65
  fake rocm_agent_enumerator 0 gfx000
  refuses "target is 'native'" resolve native
  prints "$(resolve all)"
}

"$2"
