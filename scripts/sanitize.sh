#!/usr/bin/env bash
# Runs the C++ tests under AddressSanitizer and UBSan, then those with threads under ThreadSanitizer.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

(($# == 0)) || misuse "sanitize takes no arguments, but got '$1'"

need_for asan
export UBSAN_OPTIONS=${UBSAN_OPTIONS-print_stacktrace=1}
export TSAN_OPTIONS=${TSAN_OPTIONS-halt_on_error=1}
export CTEST_PARALLEL_LEVEL=${CTEST_PARALLEL_LEVEL:-$(nproc)}
for preset in asan tsan; do
  build "$preset"
  ctest --preset "$preset"
done
