#!/usr/bin/env bash
# Builds for this machine's GPU, checks and times it, and writes a report. It installs and downloads
# nothing, so that it works on a machine without a network.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

usage() {
  cat <<'END'
usage: ./run gpu-check [cuda | hip] [-B FOLDER] [-DNAME=VALUE ...]

Builds for this machine's GPU, compares it with the reference, replays a graph, times the workloads
and writes FOLDER/report.txt. It needs the vendor's toolkit, a C++ compiler, CMake, and make or Ninja.

  cuda, hip      the back end, on a machine with both kinds of GPU (default: cuda)
  -B FOLDER      where to build (default: build/gpu-check)
  -DNAME=VALUE   goes to CMake, such as -DCMAKE_CUDA_COMPILER=PATH

It takes the first GPU that CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES leaves visible.
END
}

backend='' folder=$root/build/gpu-check settings=()
while (($# > 0)); do
  case $1 in
    cuda | hip) backend=$1 ;;
    -D?*) settings+=("$1") ;;
    -B)
      (($# > 1)) || { say "-B needs a folder" && exit 2; }
      folder=$2
      shift
      ;;
    -h | --help) usage && exit ;;
    *) say "gpu-check does not take '$1'; try --help" && exit 2 ;;
  esac
  shift
done

# A kernel that hangs must still leave a report.
time_limit=15m

field() { printf '%-10s %s\n' "$1:" "${2:-unknown}"; }

fail() {
  printf '\nFAILED: %s\n' "$1"
  exit 1
}

commit() {
  [[ -e $root/.git ]] && git -C "$root" describe --always --abbrev=12 --dirty 2>/dev/null
}

driver() {
  if [[ $backend == cuda ]]; then
    nvidia-smi --query-gpu=driver_version --format=csv,noheader | head -n 1
  else
    cat /sys/module/amdgpu/version || { [[ -d /sys/module/amdgpu ]] && echo "the kernel's own amdgpu"; }
  fi 2>/dev/null
}

# As CMake identified them, for CXX, CUDA or HIP.
compiler() {
  sed -nE "s/^set\(CMAKE_$1_COMPILER_(ID|VERSION) \"(.+)\"\)/\2/p" \
    "$folder/$backend"/CMakeFiles/*/CMake"$1"Compiler.cmake 2>/dev/null | paste -sd ' '
}

choose_backend() {
  local targets
  targets=$(cmake -DTARGETS=native -P "$root/cmake/GpuTargets.cmake" 2>/dev/null) || targets=''
  field found "${targets:-no GPU}"
  if [[ $backend != hip && $targets == *sm_* ]]; then
    backend=cuda
  elif [[ $backend != cuda && $targets == *gfx* ]]; then
    backend=hip
  else
    fail "no ${backend:+$backend }GPU was found, so nothing was checked. NVIDIA's are found by \
nvidia-smi and AMD's by rocm_agent_enumerator. './run gpu-build' compiles without a GPU."
  fi
}

# logged WHAT COMMAND...
logged() {
  "${@:2}" >>"$folder/build.log" 2>&1 && return
  printf '\nThe first errors in build.log, and its end:\n'
  grep -i -m 10 -E 'error( |:)' "$folder/build.log" | cut -c 1-400 || true
  echo ...
  tail -n 30 "$folder/build.log" | cut -c 1-400
  fail "$1 did not succeed, so nothing was checked"
}

build_checker() {
  local language=${backend^^} build=$folder/$backend
  if has_command ninja; then export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}; fi
  # An earlier run's settings or toolkit must not reach this report.
  rm -rf "$build/CMakeCache.txt" "$build/CMakeFiles"
  : >"$folder/build.log"
  logged configuring cmake -S "$root" -B "$build" -DCMAKE_BUILD_TYPE=Release \
    "-DROWGRAD_$language=ON" -DROWGRAD_GPU_TARGETS=native -DROWGRAD_HIGHWAY=OFF \
    -DROWGRAD_BUILD_EXAMPLES=OFF -DROWGRAD_INSTALL=OFF "${settings[@]}"
  field compiler "$(compiler CXX)"
  field toolkit "$(compiler "$language")"
  logged building cmake --build "$build" --target rowgrad_gpu_check \
    --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
  field built "in $SECONDS s"
}

check() {
  echo "rowgrad GPU check"
  field date "$(date -u '+%F %R UTC')"
  field commit "$(commit)"
  field system "$(uname -srm), $(nproc) cores"
  has_command cmake || fail "CMake is not installed; 3.22 or later is needed"
  field cmake "$(cmake --version | sed -n '1s/.* //p') ${settings[*]}"
  cmake -DTARGETS=all -P "$root/cmake/GpuTargets.cmake" >/dev/null || fail "this CMake cannot read the project"
  choose_backend
  field driver "$(driver)"
  build_checker
  local status=0
  # The checker chooses its kernels itself, and `checked` cannot be captured or timed.
  env -u ROWGRAD_BACKEND timeout --foreground --kill-after=30 "$time_limit" \
    "$folder/$backend/tools/gpu_check/rowgrad_gpu_check" "$backend" || status=$?
  ((status != 124)) || fail "the last step above had not ended after $time_limit"
  ((status <= 1)) || fail "the checker ended with status $status in the last step above"
  echo "It took $SECONDS s in all."
  return "$status"
}

mkdir -p "$folder"
trap 'say "the report is in $folder/report.txt"' EXIT
check 2>&1 | tee "$folder/report.txt"
