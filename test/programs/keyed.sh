#!/usr/bin/env bash
# Tests of the manual's first keyed program. Usage: keyed.sh PROGRAM FUNCTION
program=$(readlink -f "$1")
# shellcheck source=test/programs/expect.sh
source "$(dirname "${BASH_SOURCE[0]}")/expect.sh"

example=$root/examples/keyed/main.cpp

test_keeps_the_key_that_stays() {
  succeeds "$program"
  prints '^output 1\.00 after 101 evictions$'
}

test_is_the_program_in_the_manual() {
  # shellcheck disable=SC2016 # the backticks are Markdown's
  sed -n '/^```cpp$/,$ { /^```cpp$/d; /^```$/q; p; }' "$root/docs/cpp-keyed.md" >manual.cpp
  succeeds diff -u manual.cpp "$example"
  (($(wc -l <"$example") <= 30)) || fail "it is longer than 30 lines"
}

"$2"
