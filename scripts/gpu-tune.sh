#!/usr/bin/env bash
# Builds the tuner for this machine's GPU and runs it. Like gpu-check.sh, it needs no network.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

usage() {
  cat <<'END'
usage: ./run gpu-tune [cuda | hip] [OPTION ...] [-B FOLDER] [-DNAME=VALUE ...]

Tries variants of this GPU's row of the tuning table, one field at a time and then the winners
together, and prints the best row. It rejects a variant that changes a bit or spills registers.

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

misuse() { say "$1" && exit 2; }
fail() { say "$1" && exit 1; }

backend='' folder=$root/build/gpu-tune limit=300 settings=() options=() clock=()
! is_emulated || folder+=-emulated
while (($# > 0)); do
  case $1 in
    cuda | hip) backend=$1 ;;
    -D?*) settings+=("$1") ;;
    --small) options=(--scale 0.001 --rounds 1 "${options[@]}") ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    -B | --limit | --only | --workload | --scale | --rounds)
      (($# > 1)) || misuse "$1 needs a value"
      case $1 in
        -B) folder=$2 ;;
        --limit) limit=$2 ;;
        *) options+=("$1" "$2") ;;
      esac
      shift
      ;;
    -h | --help) usage && exit ;;
    *) misuse "gpu-tune does not take '$1'; try --help" ;;
  esac
  shift
done
[[ $limit =~ ^[1-9][0-9]*$ ]] || misuse "--limit is '$limit', but must be a number of seconds"

has_command cmake || fail "CMake is not installed; 3.22 or later is needed"
find_gpu || fail "no ${backend:+$backend }GPU was found, so nothing was tuned"
folder=$(realpath -m "$folder")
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

if is_emulated; then
  echo 'This GPU is emulated, so every time below is modelled, not measured.'
  # Its events keep time only while it profiles.
  clock=("$root/test/emugpu/emugpu" --profile /dev/null) options+=(--times modelled)
fi
unset ROWGRAD_BACKEND
export ROWGRAD_BUILD_TRIALS=$root/scripts/gpu-trials.sh
# The tuner keeps the limit itself, between calls. The outer one is for a kernel that hangs.
left=$((limit > SECONDS + 2 ? limit - SECONDS - 2 : 0))
within $((left + 30)) env -C "$build" "${clock[@]}" tools/gpu_tune/rowgrad_gpu_tune \
  --backend "$backend" --limit "$left" "${options[@]}" || status=$?
((status != 124)) || fail "the tuner had not ended 30 s after its limit"
say "that took $SECONDS s"
exit $status
