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

# One wheel serves every torch, so this takes the package that the usual tests do.
test_oldest_torch() {
  local oldest=$root/build/oldest-torch site
  need_for release
  python_for test
  python_for_oldest_torch
  install_package
  site=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  rm -rf "$oldest/package" && mkdir "$oldest/package" && ln -s "$site"/rowgrad* "$oldest/package"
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
  *)
    say "test takes cpp, python, oldest-torch or options, but got '$1'; try ./run help"
    exit 2
    ;;
esac
