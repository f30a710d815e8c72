#!/usr/bin/env bash
# Builds and runs the tests of C++, of Python, or both.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

test_cpp() {
  local preset=dev
  need_for dev
  want wordnet-base
  if is_emulated; then
    preset=emulated
    configure_with_gpu emulated
  fi
  build "$preset"
  CTEST_PARALLEL_LEVEL=${CTEST_PARALLEL_LEVEL:-$(nproc)} ctest --preset "$preset" "$@"
}

test_python() {
  need_for release
  python_for test
  if has_nvidia_gpu; then python_for_cuda; fi
  install_package
  # The installed package is under test, whatever else PYTHONPATH offers.
  env -u PYTHONPATH -u ROWGRAD_BACKEND "$venv/bin/python" -m pytest "$@"
}

# The package goes to a folder of its own, so that test/packaging/wheel.sh finds only torch there.
test_oldest_torch() {
  need_for release
  python_for_oldest_torch
  python_for_building "$oldest"
  rm -rf "$oldest/package"
  "$oldest/bin/python" -m pip install --quiet --no-deps --no-build-isolation \
    --config-settings build-dir=build/wheel-oldest --target "$oldest/package" "$root"
  env -u ROWGRAD_BACKEND PYTHONPATH="$oldest/package" "$oldest/bin/python" -m pytest "$@"
}

case ${1:-} in
  '')
    test_cpp
    test_python
    ;;
  cpp | python | oldest-torch) "test_${1/-/_}" "${@:2}" ;;
  -k | *test/python* | *.py | *.py::*) test_python "$@" ;;
  -*) test_cpp "$@" ;;
  *) misuse "test takes cpp, python, oldest-torch or options, but got '$1'; try ./run help" ;;
esac
