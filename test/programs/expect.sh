# shellcheck shell=bash
# For tests that run whole programs, as a user would. They start in an empty folder.
set -euo pipefail
unset ROWGRAD_BACKEND

# shellcheck disable=SC2034 # for the scripts that source this one
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

fail() {
  printf '%s\n\nFAILED: %s\n' "${output:-}" "$*" >&2
  exit 1
}

skip() {
  echo "skipped: $*"
  exit 77
}

# mock FILE SCRIPT: a program that runs this shell script.
mock() {
  mkdir -p "$(dirname "$1")"
  printf '#!/bin/sh\n%s\n' "$2" >"$1"
  chmod +x "$1"
}

# stand_in_runtime FILE: an empty library that calls itself a HIP runtime of version 99.
stand_in_runtime() { "${CXX:-c++}" -shared -x c++ /dev/null -Wl,-soname,libamdhip64.so.99 -o "$1"; }

# These run a command, and keep what it printed in `output`.
succeeds() { output=$("$@" 2>&1) || fail "'$*' ended with status $?"; }

# refuses PATTERN COMMAND...
refuses() {
  local status=0
  output=$("${@:2}" 2>&1) || status=$?
  ((status == 1 || status == 2)) || fail "'${*:2}' ended with status $status, not with an error"
  prints "$1"
}

prints() { grep -Eq -- "$1" <<<"$output" || fail "no line matches '$1'"; }

omits() { ! grep -Eq -- "$1" <<<"$output" || fail "a line matches '$1'"; }

# page_shows PAGE FILE LINES: the page's first C++ block is the file, of at most so many lines.
page_shows() {
  # shellcheck disable=SC2016 # the backticks are Markdown's
  sed -n '/^```cpp$/,$ { /^```cpp$/d; /^```$/q; p; }' "$root/$1" >shown.cpp
  succeeds diff -u shown.cpp "$root/$2"
  (($(wc -l <shown.cpp) <= $3)) || fail "$2 is longer than $3 lines"
}
