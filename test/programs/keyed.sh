#!/usr/bin/env bash
# Tests of the manual's first keyed program. Usage: keyed.sh PROGRAM FUNCTION
program=$(readlink -f "$1")
# shellcheck source=test/programs/expect.sh
source "$(dirname "${BASH_SOURCE[0]}")/expect.sh"

test_keeps_the_key_that_stays() {
  succeeds "$program"
  prints '^output 1\.00 after 101 evictions$'
}

test_is_the_program_in_the_manual() {
  page_shows docs/cpp-keyed.md examples/keyed/main.cpp 30
}

"$2"
