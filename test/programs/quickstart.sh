#!/usr/bin/env bash
# Tests of the README's example. Usage: quickstart.sh PROGRAM FUNCTION
program=$(readlink -f "$1")
# shellcheck source=test/programs/expect.sh
source "$(dirname "${BASH_SOURCE[0]}")/expect.sh"

test_reaches_its_target() {
  succeeds "$program"
  prints '^outputs 1\.00 and 1\.00$'
}

test_is_the_first_example_of_the_readme() {
  page_shows README.md examples/quickstart/main.cpp 25
}

"$2"
