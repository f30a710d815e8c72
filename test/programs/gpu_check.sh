#!/usr/bin/env bash
# `./run gpu-check` and `gpu-tune` without a GPU. Mocks stand in for the vendors' tools.
# shellcheck disable=SC2016 # the mocks expand their own variables
program=$(readlink -f "$1")
# shellcheck source=test/programs/expect.sh
source "$(dirname "${BASH_SOURCE[0]}")/expect.sh"

real_cmake=$(command -v cmake)
real_python=$(python3 -c 'import sys; print(sys.executable)' 2>/dev/null) || true
mock bin/nvidia-smi 'exit 9'
mock bin/rocm_agent_enumerator 'echo gfx000'
mock bin/python3 'exit 1'
PATH=$scratch/bin:$PATH
unset EMUGPU_CMAKE_ARGS

gpu_check() { "$root/run" gpu-check -B out "$@"; }

report_has() { grep -Eq -- "$1" out/report.txt || fail "no line of the report matches '$1'"; }

# mock_build BACKEND SCRIPT: such a GPU, and a build that succeeds and gives a checker with this script.
mock_build() {
  if [[ $1 == hip ]]; then
    mock bin/rocm_agent_enumerator 'echo gfx000; echo gfx942'
  else
    mock bin/nvidia-smi 'echo 9.0'
  fi
  mock bin/cmake "case \$1 in -S | --build) echo \"\$*\" ;; *) exec '$real_cmake' \"\$@\" ;; esac"
  mock "out/$1/tools/gpu_check/rowgrad_gpu_check" "$2"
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
  mock_build hip 'echo "PASSED on $1 ${ROWGRAD_BACKEND:-alone}"'
  ROWGRAD_BACKEND=checked succeeds gpu_check
  report_has 'PASSED on hip alone'
  report_has '^skipped: there is no python3 with nanobind'
  report_has '^kernels: +skipped'
  succeeds cat out/build.log
  prints 'ROWGRAD_HIP=ON .*TARGETS=native .*HIGHWAY=OFF'
  mock_build hip 'echo FAILED: 1 failed; exit 1'
  refuses 'FAILED: 1 failed' gpu_check
}

test_goes_on_after_a_crash_and_a_hang() {
  mock_build hip 'case $3 in
    cases) printf "generated cases"; exit 134 ;;
    graphs) sleep 60 ;;
    *) echo "$3 ran" ;;
  esac'
  refuses 'FAILED: the checker ended with status 134' gpu_check cpp timings --limit 3
  report_has '^generated cases'
  report_has 'FAILED: the checker had not ended after [1-3] s'
  report_has '^workloads ran'
  report_has '^cpp: +FAILED'
  report_has '^timings: +passed'
}

test_reruns_one_seed_or_workload_into_the_same_report() {
  refuses 'name the stage' gpu_check --seed 7
  mock bin/rocm_agent_enumerator 'echo gfx942'
  refuses 'run the stage build' gpu_check cpp
  mock_build hip 'echo "got $*"'
  succeeds gpu_check cpp --seed 7 --small
  prints 'got hip --only cases .*--cases 1 --seed 7$'
  omits 'only (graphs|workloads)'
  succeeds gpu_check timings --workload=zipf --scale 0.1
  report_has 'got hip --only timings --workload zipf --scale 0.1$'
  report_has 'seed 7'
  succeeds gpu_check build
  succeeds cat out/report.txt
  omits 'seed 7'
}

test_gives_pytest_the_package_and_the_pattern() {
  mock_build cuda true
  mock bin/python3 '[ "$1" = -c ] || { echo "$PYTHONPATH: $*"; exit 5; }'
  refuses 'left no package' gpu_check python
  mkdir out/cuda/site
  refuses 'pytest ended with status 5' gpu_check python -k 'adam or sgd'
  prints 'out/cuda/site.*: -m pytest test/python -m gpu .*-k adam or sgd$'
}

test_runs_pytest_on_both_sides_of_the_gate() {
  mock_build hip true
  mkdir out/hip/site
  mock bin/python3 '[ "$1" = -c ] || { echo "$2 with $ROWGRAD_HIP_BACKWARD"; exit "$ROWGRAD_HIP_BACKWARD"; }'
  ROWGRAD_HIP_BACKWARD=1 refuses '^== python: +FAILED' gpu_check python
  prints '^pytest with 0$'
  prints '^pytest with 1$'
  mock_build hip 'echo "idle gate: it does not serve gfx1100"'
  succeeds gpu_check python
  prints '^pytest with 0$'
  prints '^skipped: it does not serve gfx1100'
}

test_times_each_launch_on_both_sides_of_the_gate() {
  [[ -n $real_python ]] || skip "there is no python3"
  mock_build hip true
  mock bin/python3 "exec '$real_python' \"\$@\""
  mock out/hip/tools/gpu_check/rowgrad_hip_launches 'echo a size
    printf "update 4 256 9 3 5\tvoid hip::entry<hip::Gate$ROWGRAD_HIP_BACKWARD>(int)\n"'
  succeeds gpu_check kernels --workload zipf
  prints '^  update +5.0 +4  Gate0$'
  prints '^  update +5.0 +4  Gate1$'
  succeeds cat out/kernels-gate-1.tsv
  prints '^zipf.update.5.0.3.0.9.0.4.256.void .*Gate1'
}

test_lets_an_overrun_fault_on_amd() {
  mock_build hip 'echo "$HSA_DISABLE_FRAGMENT_ALLOCATOR $ROWGRAD_KIT_NO_GUARDS: $*"
    [ "$7" != cases ] || exit 134'
  refuses 'FAILED: the checker ended with status 134' gpu_check sanitizer
  prints '^1 1: hip --cases 30 .*--only workloads$'
}

test_tunes_each_side_of_the_gate_within_the_limit() {
  mock_build hip true
  mock out/hip/tools/gpu_tune/rowgrad_gpu_tune 'echo "got $*"; [ "$4" = 0 ]'
  refuses 'got --backend hip --gate 1 --limit 4[0-9][0-9] --only wave_runs$' \
    "$root/run" gpu-tune -B out --limit=1000 --only wave_runs
  prints 'got --backend hip --gate 0 --limit 9[0-9][0-9] --only wave_runs$'
  mock_build cuda true
  mock out/cuda/tools/gpu_tune/rowgrad_gpu_tune 'echo "got $*"'
  succeeds "$root/run" gpu-tune -B out --rounds 3 --small
  prints 'got --backend cuda --gate 0 .*--scale 0.001 --rounds 1 --rounds 3$'
  omits 'gate 1'
  refuses "gpu-tune does not take '--seed'" "$root/run" gpu-tune --seed 1
  refuses '--only needs a value' "$root/run" gpu-tune --only
  refuses "--limit is '0'" "$root/run" gpu-tune --limit 0
}

test_runs_each_sanitizer_or_says_why_not() {
  mock_build cuda true
  mock bin/compute-sanitizer 'echo "$ROWGRAD_KIT_NO_GUARDS: watched $*"; [ "$2" != memcheck ]'
  refuses 'sanitizer: FAILED' gpu_check sanitizer --workload zipf
  prints '^1: watched --tool racecheck --error-exitcode 1 .* --only workloads --workload zipf$'
  mock bin/compute-sanitizer 'echo "Error: Device not supported"; exit 1'
  succeeds gpu_check sanitizer
  prints 'skipped: compute-sanitizer does not support this device'
  rm bin/compute-sanitizer
  ! command -v compute-sanitizer || return 0
  succeeds gpu_check sanitizer
  prints 'skipped: compute-sanitizer is not on the PATH'
}

# Copies of the script and the workloads' names lie beside an emulator that models a fill and a launch.
test_sets_each_launch_beside_its_model() {
  [[ -n $real_python ]] || skip "there is no python3"
  install -D "$root/scripts/kernel_times.py" scripts/kernel_times.py
  install -D <(printf '[%s]\n' crashes differs agrees) kit/workloads.ini
  mock test/emugpu/emugpu 'printf "%s\t%s\t%s\t%s\n" blocks threads model_us name 0 0 9 fill \
    4 128 10 "void gpu::entry<gpu::Forward>(int)" >"$2"'
  mock launches 'echo a size; case $3 in
    crashes) echo out of memory >&2; exit 1 ;;
    differs) echo forward 4 64 1 ;;
    agrees) echo forward 4 128 90 14 15 ;;
  esac'
  refuses 'crashes: FAILED: .*out of memory' "$real_python" scripts/kernel_times.py "$PWD/launches" table
  prints "FAILED: the 1 launches here are not the emulator's"
  prints '^  forward +15.0 +10.0 +1.50  Forward$'
  succeeds cat table
  prints '^agrees.forward.15.0.14.0.90.0.4.128.10.void'
}

test_refuses_what_is_not_a_gpu() {
  refuses "does not take 'cpu'" gpu_check cpu
  refuses 'usage: ' "$program" reference
  refuses "--workload is 'zip', but must be one of: uniform zipf" "$program" cuda --workload zip
  refuses "--scale is '2'" "$program" cuda --scale 2
  export CUDA_VISIBLE_DEVICES=-1 HIP_VISIBLE_DEVICES=-1
  refuses "FAILED: back end 'cuda' is not available" "$program" cuda
  refuses "FAILED: back end 'hip' is not available" "$program" hip
}

"$2"
