#!/usr/bin/env bash
# Builds the tuner for this machine's GPU and runs it. Like gpu-check.sh, it needs no network.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
# shellcheck source=scripts/gpu-arguments.sh
source "$root/scripts/gpu-arguments.sh"

usage() {
  cat <<'END'
usage: ./run gpu-tune [cuda | hip] [OPTION ...] [-B FOLDER] [-DNAME=VALUE ...]

Tries variants of this GPU's row of the tuning table, one field at a time and then the winners
together, and prints the best row. It rejects a variant that changes a bit or spills registers.
On AMD it does that for each side of the gate.

  cuda, hip          the back end, on a machine with both kinds of GPU (default: cuda)
  --only LIST        only these fields or values, as in wave_runs,sum_blocks=6: see src/gpu/tuning.hpp
  --workload NAME    only this workload
  --scale FRACTION   keep at most this much of each workload's rows and batch
  --rounds N         how many rounds of each timing (default: 5)
  --small            sizes for the emulator: --scale 0.001 --rounds 1
  --limit SECONDS    for all of it, builds included (default: 300)
  -B FOLDER          where to build (default: build/gpu-tune, or build/gpu-tune-emulated)
  -DNAME=VALUE       goes to CMake, such as -DCMAKE_CUDA_COMPILER=PATH

It needs what gpu-check needs, and about 16 cores to try everything in the default time. A second
run reuses what the first has compiled.
END
}

fail() { say "$1" && exit 1; }

own_options='--only|--workload'
take_option() { options+=("$@"); }
take_word() { [[ $1 == --small ]] && options=(--scale 0.001 --rounds 1 "${options[@]}"); }

parse_arguments gpu-tune 300 "$@"

has_command cmake || fail "CMake is not installed; 3.22 or later is needed"
find_gpu || fail "no ${backend:+$backend }GPU was found, so nothing was tuned"
build=$folder/$backend
mkdir -p "$build"

say "building for $targets; the log is $folder/build.log"
status=0
{
  configure_offline "$build" "${settings[@]}" &&
    within $((limit - SECONDS)) cmake --build "$build" --target rowgrad_gpu_tune \
      --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
} >"$folder/build.log" 2>&1 || status=$?
((status != 124)) || fail "the build had not ended after $limit s; run it again, or raise --limit"
((status == 0)) || { tail -n 30 "$folder/build.log" >&2 && fail "the build did not succeed"; }

clock=()
if is_emulated; then
  echo 'This GPU is emulated, so every time below is modelled, not measured.'
  # Its events keep time only while it profiles.
  clock=("$root/test/emugpu/emugpu" --profile /dev/null) options+=(--times modelled)
fi
unset ROWGRAD_BACKEND
export ROWGRAD_BUILD_TRIALS=$root/scripts/gpu-trials.sh

# tune GATE DIVISOR: it gets the time that is left, divided by DIVISOR.
tune() {
  local left=$((limit > SECONDS + 2 ? (limit - SECONDS - 2) / $2 : 0))
  # The tuner keeps the limit itself, between calls. The outer one is for a kernel that hangs.
  within $((left + 30)) env -C "$build" "${clock[@]}" tools/gpu_tune/rowgrad_gpu_tune \
    --backend "$backend" --gate "$1" --limit "$left" "${options[@]}" || status=$?
  ((status != 124)) || fail "the tuner had not ended 30 s after its limit"
}

# The gated side goes first: on a GPU that it does not serve, the other then has all the time.
if [[ $backend == hip ]]; then tune 1 2 && echo; fi
tune 0 1
say "that took $SECONDS s"
exit $status
