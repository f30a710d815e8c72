#!/usr/bin/env bash
# Tests of the README's example. Usage: quickstart.sh PROGRAM FUNCTION
program=$(readlink -f "$1")
# shellcheck source=test/programs/expect.sh
source "$(dirname "${BASH_SOURCE[0]}")/expect.sh"

example=$root/examples/quickstart/main.cpp

test_reaches_its_target() {
  succeeds "$program"
  prints '^outputs 1\.00 and 1\.00$'
}

test_is_the_first_example_of_the_readme() {
  # shellcheck disable=SC2016 # the backticks are Markdown's
  sed -n '/^```cpp$/,$ { /^```cpp$/d; /^```$/q; p; }' "$root/README.md" >readme.cpp
  succeeds diff -u readme.cpp "$example"
  (($(wc -l <"$example") <= 25)) || fail "it is longer than 25 lines"
}

"$2"
