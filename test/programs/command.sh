#!/usr/bin/env bash
# Tests of the rowgrad command. Usage: command.sh PROGRAM FUNCTION
program=$(readlink -f "$1")
# shellcheck source=test/programs/expect.sh
source "$(dirname "${BASH_SOURCE[0]}")/expect.sh"

unset ROWGRAD_HIP_BACKWARD ROWGRAD_LOG

test_help() {
  succeeds "$program" --help
  prints '^  selftest '
  for command in info explain selftest; do
    succeeds "$program" "$command" --help
    prints "^usage: rowgrad $command"
  done
  prints '^  --seed '
  succeeds "$program" --version
  prints '^rowgrad [0-9]+\.[0-9]+\.[0-9]+$'
}

test_has_the_listed_interface() {
  command -v python3 >/dev/null || skip 'no python3'
  succeeds python3 -B "$root/test/interface/command.py" "$program"
}

test_info() {
  succeeds env OMP_NUM_THREADS=1 ROWGRAD_BACKEND=reference "$program" info
  prints '^build: .*(static|shared) library'
  prints '^vector target: +[a-z]'
  prints '^threads: +1 '
  prints '^gates: '
  prints '^ROWGRAD_BACKEND: reference$'
  prints '^reference +reference +debug +available'
  prints '^checked +checked +debug +available'
  prints '^default kernel: reference$'
}

test_every_listed_kernel_can_be_picked_or_says_why_not() {
  succeeds "$program" info
  local list=$output name backend status
  prints '^cpu.* available: '
  while read -r name backend _ status; do
    # Two back ends share this kernel.
    [[ $name == gpu_generic ]] || backend=$name
    if [[ $status == available:* && $name != checked && $name != hip_tuned ]]; then
      succeeds "$program" explain --backend "$backend"
      prints "^kernel: $name$"
    elif [[ $status == 'not available:'* ]]; then
      refuses "'$backend' is not available" "$program" explain --backend "$backend"
    fi
  done <<<"$list"
}

test_explain() {
  succeeds env ROWGRAD_BACKEND=reference "$program" explain --device cpu \
    --optimizer rowwise_adagrad --dtype=fp16 --dim 160,4 --pooling mean
  [[ $output == $'kernel: reference\nreason: ROWGRAD_BACKEND '* ]] || fail "not kernel, then reason"
}

test_info_says_where_the_gate_is_set() {
  succeeds "$program" info
  prints '^gates: +ROWGRAD_HIP_BACKWARD is off by default, and compiled (in|out)$'
  succeeds env ROWGRAD_HIP_BACKWARD=True "$program" info
  prints '^gates: +ROWGRAD_HIP_BACKWARD is on by the environment,'
  succeeds env ROWGRAD_HIP_BACKWARD=OFF "$program" info
  prints '^gates: +ROWGRAD_HIP_BACKWARD is off by the environment,'
}

test_a_switch_refuses_other_values() {
  local valid='1, on or true.*0, off or false'
  refuses "ROWGRAD_HIP_BACKWARD is 'yes'.*$valid" env ROWGRAD_HIP_BACKWARD=yes "$program" info
  refuses "ROWGRAD_HIP_BACKWARD is '2'.*$valid" env ROWGRAD_HIP_BACKWARD=2 "$program" explain \
    --device gfx942
}

test_explain_needs_no_gpu() {
  for device in sm_90 gfx90a gfx942 gfx1100; do
    succeeds "$program" explain --device "$device" --optimizer rowwise_adagrad --dtype fp16 --dim 160
    [[ $output == $'kernel: gpu_generic\nreason: '* ]] || fail "not kernel, then reason"
  done
  prints "'hip', and ROWGRAD_HIP_BACKWARD is off by default"
  succeeds env ROWGRAD_HIP_BACKWARD=1 "$program" explain --device sm_90
  prints '^kernel: gpu_generic$'
  prints "'cuda'"
  omits ROWGRAD_HIP_BACKWARD
  refuses "needs the back end 'hip'" "$program" explain --device gfx942 --backend cuda
}

test_the_log_has_each_choice_once() {
  succeeds "$program" selftest --cases 13
  omits '^rowgrad: update'
  # Each case updates with the default back end and with the reference.
  succeeds env ROWGRAD_LOG=1 "$program" selftest --cases 13
  output=$(grep '^rowgrad: update' <<<"$output") || fail "nothing was logged"
  prints '^rowgrad: update on cpu takes cpu_[a-z0-9_]+: '
  prints '^rowgrad: update on cpu takes reference: '
  [[ -z $(sort <<<"$output" | uniq -d) ]] || fail "a choice was logged twice"
}

test_selftest() {
  succeeds "$program" selftest --cases 13 --seed 18446744073709551615
  prints '\b13\b'
}

test_unknown_names_get_the_valid_ones() {
  refuses "'adamw'.*rowwise_adagrad" "$program" explain --optimizer adamw
  refuses "'fp8'.*bf16" "$program" explain --dtype fp8
  refuses "'min'.*mean" "$program" explain --pooling min
  refuses "'abacus'.*cpu" "$program" explain --device abacus
  refuses "'abacus'.*reference" "$program" selftest --backend abacus
  refuses "'abacus' in ROWGRAD_BACKEND.*reference" env ROWGRAD_BACKEND=abacus "$program" info
}

test_bad_command_lines() {
  refuses 'give a command' "$program"
  refuses "unknown command 'train'" "$program" train
  refuses "unknown option '--dim'" "$program" info --dim 4
  refuses '--dim needs a value' "$program" explain --dim
  refuses '--dim needs a value' "$program" explain --dim --dtype fp16
  for value in 0 -1 65537 4x 1.5 '' 99999999999999999999; do
    refuses "--dim is '$value'.* 1 to 65536" "$program" explain --dim "$value"
  done
  refuses "--cases is '0'" "$program" selftest --cases 0
  refuses "--seed is '-1'" "$program" selftest --seed -1
}

"$2"
