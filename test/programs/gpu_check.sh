#!/usr/bin/env bash
# `./run gpu-check` where there is no GPU or a step goes wrong. Mocks stand in for the vendors' tools.
# shellcheck disable=SC2016 # the mocks expand their own variables
program=$(readlink -f "$1")
# shellcheck source=test/programs/expect.sh
source "$(dirname "${BASH_SOURCE[0]}")/expect.sh"

# mock NAME SCRIPT
mock() {
  mkdir -p "$(dirname "$1")"
  printf '#!/bin/sh\n%s\n' "$2" >"$1"
  chmod +x "$1"
}

real_cmake=$(command -v cmake)
mock bin/nvidia-smi 'exit 9'
mock bin/rocm_agent_enumerator 'echo gfx000'
PATH=$scratch/bin:$PATH

gpu_check() { "$root/run" gpu-check -B out "$@"; }

report_has() { grep -Eq -- "$1" out/report.txt || fail "no line of the report matches '$1'"; }

# An AMD GPU, and a build that succeeds and gives a checker with this script.
mock_build() {
  mock bin/rocm_agent_enumerator 'echo gfx000; echo gfx942'
  mock bin/cmake "case \$1 in -S | --build) echo \"\$*\" ;; *) exec '$real_cmake' \"\$@\" ;; esac"
  mock out/hip/tools/gpu_check/rowgrad_gpu_check "$1"
}

test_says_that_there_is_no_gpu() {
  refuses 'FAILED: no GPU was found' gpu_check
  report_has '^commit: '
  report_has 'FAILED: no GPU was found'
  mock bin/nvidia-smi 'echo 9.0'
  refuses 'FAILED: no hip GPU was found' gpu_check hip
}

test_reports_a_failed_build() {
  mock bin/nvidia-smi 'case $1 in *driver*) echo 580.65 ;; *) echo 9.0 ;; esac'
  refuses 'FAILED: configuring' gpu_check -DCMAKE_CUDA_COMPILER=/no/such/nvcc
  report_has '^found: +sm_90'
  report_has '^driver: +580.65'
  report_has '^ +/no/such/nvcc'
}

test_ends_as_the_checker_does() {
  mock_build 'echo "PASSED on $1 ${ROWGRAD_BACKEND:-alone}"'
  ROWGRAD_BACKEND=checked succeeds gpu_check
  report_has 'PASSED on hip alone'
  succeeds cat out/build.log
  prints 'ROWGRAD_HIP=ON .*TARGETS=native .*HIGHWAY=OFF'
  mock_build 'echo FAILED: 1 failed; exit 1'
  refuses 'FAILED: 1 failed' gpu_check
}

test_reports_a_crash() {
  mock_build 'printf "graph replay"; exit 134'
  refuses 'FAILED: the checker ended with status 134' gpu_check
  report_has '^graph replay'
}

test_refuses_what_is_not_a_gpu() {
  refuses "does not take 'cpu'" gpu_check cpu
  refuses 'usage: ' "$program" reference
  export CUDA_VISIBLE_DEVICES=-1 HIP_VISIBLE_DEVICES=-1
  refuses "FAILED: back end 'cuda' is not available" "$program" cuda
  refuses "FAILED: back end 'hip' is not available" "$program" hip
}

"$2"
