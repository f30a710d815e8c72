#!/usr/bin/env bash
# Builds for this machine's GPU, checks and times it, and writes a report. It installs and downloads
# nothing, so that it works on a machine without a network.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
# shellcheck source=scripts/gpu-arguments.sh
source "$root/scripts/gpu-arguments.sh"

usage() {
  cat <<'END'
usage: ./run gpu-check [cuda | hip] [STAGE ...] [OPTION ...] [-B FOLDER] [-DNAME=VALUE ...]

Runs the named stages, or all, on this machine's GPU. Results go to the screen and to
FOLDER/report.txt, which `build` starts afresh. A failure in one stage does not stop the next.
On AMD, every stage takes both sides of the gate.

  build       the checker and the Python package, which the other stages use
  cpp         generated cases and the workloads against the reference, a large table, graphs
  python      the Python tests that use the GPU, with python3 and its packages
  timings     each workload's calls, beside the copy bandwidth
  kernels     each launch's time: on sm_90 beside the emulator's model of it, on AMD by itself
  sanitizer   cases and workloads under compute-sanitizer's memcheck, synccheck and racecheck;
              on AMD, with each buffer in pages of its own, so that an overrun may fault

  cuda, hip          the back end, on a machine with both kinds of GPU (default: cuda)
  --seed N           only the generated case of this seed, or with --cases those from it on
  --workload NAME    only this workload
  --only PART        in cpp and sanitizer, only: cases, workloads, large-table or graphs
  -k PATTERN         only the Python tests that match
  --scale FRACTION   keep at most this much of each workload's rows and batch
  --cases N          how many generated cases (default: 1000, and 30 under the sanitizer)
  --rounds N         how many rounds of each timing (default: 7)
  --small            sizes for the emulator: --scale 0.001 --cases 20 --rounds 1, brief tests
  --limit SECONDS    for each stage but build, and on AMD for each side of python and kernels
                     (default: 280)
  -B FOLDER          where to build (default: build/gpu-check, or build/gpu-check-emulated)
  -DNAME=VALUE       goes to CMake, such as -DCMAKE_CUDA_COMPILER=PATH

It needs the vendor's toolkit, a C++ compiler, CMake, and make or Ninja. It takes the first GPU that
CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES leaves visible.
END
}

own_options='-k|--only|--seed|--workload|--cases'
marker=gpu stages=() parts=() pattern=() presets=()

take_option() {
  case $1 in
    -k) pattern=(-k "$2") ;;
    --only) parts+=("$2") ;;
    --seed) parts+=(cases) presets+=(--cases 1) options+=("$@") ;;
    --workload) parts+=(workloads) options+=("$@") ;;
    *) options+=("$@") ;;
  esac
}

take_word() {
  case $1 in
    build | cpp | python | timings | kernels | sanitizer) stages+=("$1") ;;
    --small) presets=(--scale 0.001 --cases 20 --rounds 1 "${presets[@]}") marker='gpu and brief' ;;
    *) return 1 ;;
  esac
}

parse_arguments gpu-check 280 "$@"
if ((${#stages[@]} == 0)); then
  ((${#parts[@]} + ${#pattern[@]} == 0)) || misuse "name the stage to narrow down, as in: cpp --seed 7"
  stages=(build cpp python timings kernels sanitizer)
fi
# The last of two values counts.
options=("${presets[@]}" "${options[@]}")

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
  find_gpu || local none=yes
  field found "${targets:-no GPU}"
  if [[ -n ${none:-} ]]; then
    fail "no ${backend:+$backend }GPU was found, so nothing was checked. NVIDIA's are found by \
nvidia-smi and AMD's by rocm_agent_enumerator. './run gpu-build' compiles without a GPU."
  fi
}

# These two mark the stage, which goes on.
failed() { echo "FAILED: $1" && verdict=FAILED; }
skipped() { echo "skipped: $1" && verdict=skipped; }

# attempt WHAT LATER COMMAND...: runs it in what is left of the stage's time. LATER is how many
# commands follow in the stage: a twelfth of the limit is kept for each, in case a kernel hangs in
# this one. Status 1 is a failure that the command has explained.
attempt() {
  local left=$((deadline - SECONDS - $2 * limit / 12)) status=0
  ((left > 0)) || left=1
  within "$left" "${@:3}" || status=$?
  case $status in
    0) ;;
    1) verdict=FAILED ;;
    124) echo && failed "$1 had not ended after $left s; see --limit" ;;
    *) echo && failed "$1 ended with status $status in the last step above" ;;
  esac
}

# Adds the folder of the build's nvcc to the PATH, for the tools beside it.
reach_toolkit() {
  local toolkit
  toolkit=$("$root/scripts/cuda-toolkit.sh" "$build" 2>/dev/null) || return 0
  PATH+=:$toolkit/bin
}

# logged WHAT COMMAND...
logged() {
  local start
  start=$(($(wc -l <"$folder/build.log") + 1))
  "${@:2}" >>"$folder/build.log" 2>&1 && return
  printf '\nThe first errors in build.log, and its end:\n'
  tail -n "+$start" "$folder/build.log" | grep -i -m 10 -E 'error( |:)' | cut -c 1-400 || true
  echo ...
  tail -n 30 "$folder/build.log" | cut -c 1-400
  failed "$1 did not succeed"
  return 1
}

build_target() {
  logged "building $1" cmake --build "$build" --target "$1" \
    --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
}

# In the checker's folder, so that the kernels are compiled once.
build_package() {
  local python
  python=$(python3 -c 'import nanobind, sys; print(sys.executable)' 2>/dev/null) ||
    { field package 'not built, as there is no python3 with nanobind' && return; }
  logged 'configuring the package' cmake -S "$root" -B "$build" -DROWGRAD_PYTHON=ON \
    "-DPython_EXECUTABLE=$python" &&
    build_target rowgrad_python &&
    logged 'copying the package' cmake --install "$build" --component python --prefix "$site" &&
    cp -r "$root/python/rowgrad" "$site" &&
    field package "for $(python3 -V), in $site"
}

stage_build() {
  rm -rf "$site"
  : >"$folder/build.log"
  logged configuring configure_offline "$build" "${settings[@]}" || no_checker
  field compiler "$(compiler CXX)"
  field toolkit "$(compiler "${backend^^}")"
  build_target rowgrad_gpu_check || no_checker
  attempt 'the checker' 0 "$checker" "$backend" --describe
  build_package || verdict=FAILED
}

# Removes an earlier build's checker, which a later stage would take for this source's.
no_checker() {
  rm -f "$checker"
  fail "there is no checker, so nothing was checked"
}

# check_parts TITLE LATER COMMAND...: each part has its own process, because after a fault on the
# GPU all later calls of a process fail.
check_parts() {
  local part later=$(($2 + ${#parts[@]}))
  for part in "${parts[@]}"; do
    printf '\n-- %s\n' "$1$part"
    attempt 'the checker' $((--later)) "${@:3}" --only "$part" "${options[@]}"
  done
}

# on_each_side COMMAND...: for programs that take the gate from the environment. Each side has the
# stage's time.
on_each_side() {
  if [[ $backend != hip ]]; then
    "$@"
    return
  fi
  local -x ROWGRAD_HIP_BACKWARD
  local idle
  idle=$(timeout 30 "$checker" hip --describe | sed -n 's/^idle gate: //p') || true
  for ROWGRAD_HIP_BACKWARD in 0 1; do
    printf '\n-- ROWGRAD_HIP_BACKWARD=%s\n' "$ROWGRAD_HIP_BACKWARD"
    [[ $ROWGRAD_HIP_BACKWARD == 0 || -z $idle ]] || { echo "skipped: $idle" && return; }
    deadline=$((SECONDS + limit))
    "$@"
  done
}

stage_cpp() {
  local parts=("${parts[@]}")
  ((${#parts[@]} > 0)) || parts=(cases large-table graphs workloads)
  check_parts '' 0 "$checker" "$backend"
}

stage_python() {
  local module find='import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))'
  for module in nanobind torch numpy pytest hypothesis; do
    python3 -c "$find" "$module" 2>/dev/null || { skipped "there is no python3 with $module" && return; }
  done
  [[ -d $site ]] || { failed "the build stage has left no package" && return; }
  local -x PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
  attempt 'asking torch for its GPU' 1 python3 -c 'import torch
print("torch", torch.__version__, "on", torch.cuda.get_device_name())'
  # Without a GPU they would all skip, and pytest would succeed.
  [[ $verdict != FAILED ]] || return 0
  # -v writes a line for each test as it ends.
  on_each_side attempt pytest 0 env -C "$root" python3 -m pytest test/python -m "$marker" -v \
    --tb=short --continue-on-collection-errors "${pattern[@]}"
}

stage_timings() {
  local clock=()
  # The emulator's events keep time only while it profiles.
  ! is_emulated || clock=("$root/test/emugpu/emugpu" --profile /dev/null)
  attempt 'the checker' 0 "${clock[@]}" "$checker" "$backend" --only timings "${options[@]}"
}

time_hip_launches() {
  attempt 'the timing' 0 python3 "$root/scripts/kernel_times.py" --no-model \
    "$build/tools/gpu_check/rowgrad_hip_launches" "$folder/kernels-gate-$ROWGRAD_HIP_BACKWARD.tsv" \
    "${options[@]}"
}

stage_kernels() {
  local program=$build/tools/gpu_check/rowgrad_gpu_launches tool
  if [[ $backend == hip ]]; then
    python3 -c '' 2>/dev/null || { skipped "there is no python3" && return; }
    on_each_side time_hip_launches
    return
  elif [[ $targets != sm_90 || ! -x $program ]]; then
    skipped "the emulator models only sm_90, under CUDA 13"
    return
  fi
  local -x EMUGPU_CACHE=${EMUGPU_CACHE:-$root/build/emugpu}
  local -x PATH=$PATH:${EMUGPU_TOOLS:-$EMUGPU_CACHE/tools/bin}
  reach_toolkit
  # The emulator would try to install the last two.
  for tool in python3 make g++ nvdisasm cuobjdump; do
    has_command "$tool" || { skipped "the model needs $tool" && return; }
  done
  attempt 'the comparison' 0 python3 "$root/scripts/kernel_times.py" "$program" \
    "$folder/kernels.tsv" "${options[@]}"
}

stage_sanitizer() {
  local sanitizer=compute-sanitizer parts=("${parts[@]}") tool later=3
  local sizes=(--cases 30 --scale 0.002)
  ((${#parts[@]} > 0)) || parts=(cases workloads)
  # An overrun that ended in an array's guard would still be inside its allocation.
  local -x ROWGRAD_KIT_NO_GUARDS=1
  if [[ $backend == hip ]]; then
    echo "compute-sanitizer is for CUDA. Here only an access outside a buffer's pages can be found."
    # Small buffers would share a block of pages, and a fault would show some launches later.
    check_parts 'own pages: ' 0 env HSA_DISABLE_FRAGMENT_ALLOCATOR=1 AMD_SERIALIZE_KERNEL=3 \
      "$checker" hip "${sizes[@]}"
    return
  fi
  ! is_emulated || { skipped "compute-sanitizer cannot watch the emulator" && return; }
  reach_toolkit
  has_command "$sanitizer" ||
    { skipped "compute-sanitizer is not on the PATH, nor beside nvcc" && return; }
  # The checker tests every call's status itself.
  local common=(--error-exitcode 1 --print-limit 10 --report-api-errors no "$checker" cuda)
  if [[ $(timeout 30 "$sanitizer" "${common[@]}" --only graphs 2>&1) == *'Device not supported'* ]]; then
    skipped "compute-sanitizer does not support this device"
    return
  fi
  for tool in memcheck synccheck racecheck; do
    check_parts "$tool: " $((--later * ${#parts[@]})) "$sanitizer" --tool "$tool" "${common[@]}" \
      "${sizes[@]}"
  done
}

introduce() {
  echo rowgrad GPU check: "${stages[@]}" "${options[@]}" "${pattern[@]}"
  field date "$(date -u '+%F %R UTC')"
  field commit "$(commit)"
  field system "$(uname -srm), $(nproc) cores"
  has_command cmake || fail "CMake is not installed; 3.22 or later is needed"
  field cmake "$(cmake --version | sed -n '1s/.* //p') ${settings[*]}"
  cmake -DTARGETS=all -P "$root/cmake/GpuTargets.cmake" >/dev/null || fail "this CMake cannot read the project"
  choose_backend
  field driver "$(driver)"
  ! is_emulated || field emulated 'yes, so every time of the GPU below is modelled, not measured'
}

check() {
  introduce
  local build=$folder/$backend stage start deadline verdict summary=''
  local checker=$build/tools/gpu_check/rowgrad_gpu_check site=$build/site
  # The checker chooses its kernels itself, and `checked` cannot be captured or timed.
  unset ROWGRAD_BACKEND
  export PYTHONUNBUFFERED=1
  for stage in "${stages[@]}"; do
    [[ $stage == build || -x $checker ]] || fail "there is no checker yet; run the stage build"
    printf '\n== %s\n' "$stage"
    start=$SECONDS deadline=$((SECONDS + limit)) verdict=passed
    "stage_$stage"
    summary+=$'\n'$(field "$stage" "$verdict, in $((SECONDS - start)) s")
    echo "== ${summary##*$'\n'}"
  done
  ((${#stages[@]} == 1)) || echo "$summary"
  echo
  [[ $summary != *FAILED* ]]
}

mkdir -p "$folder"
[[ " ${stages[*]} " != *" build "* ]] || : >"$folder/report.txt"
trap 'say "the report is in $folder/report.txt"' EXIT
check 2>&1 | tee -a "$folder/report.txt"
