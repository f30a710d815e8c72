#!/usr/bin/env bash
# gpu-trials.sh SECONDS KERNELS...: for `./run gpu-tune`, in its build folder. Builds trials/KERNELS.so
# for each set of compiled fields, such as 4_5_4_3_1. Status 124 says that the time ran out.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
exec >>../build.log 2>&1

# One that fails must not leave an older module in its place, nor stop the others.
for kernels in "${@:2}"; do rm -f "trials/$kernels.so"; done
keep_going=(-k)
[[ ! -e build.ninja ]] || keep_going+=(0)

cmake . "-DROWGRAD_TRIALS=$(IFS=';' && echo "${*:2}")"
within $(($1 - SECONDS)) cmake --build . --target rowgrad_trials \
  --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" -- "${keep_going[@]}"
