#!/usr/bin/env bash
# What CI runs on the emulated GPU, with new memory poisoned and the streams' work held back.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

emulate() {
  local start=$SECONDS
  ./run emulate --poison --hold "$@"
  say "$* took $((SECONDS - start)) s on the emulator"
}

# A test that finds no GPU skips, which here would hide that nothing ran.
check_cpp() {
  emulate ./run test cpp -R '/cuda$|^Manual\.TakesAStepOnAGpu$' --output-junit cuda.xml
  if grep -q '<skipped' build/emulated/cuda.xml; then
    say "some tests were skipped on the emulator"
    exit 1
  fi
}

# The program is the one that a user's command builds. A skip has status 77, and so fails.
check_demo() {
  emulate ./run demo --backend cuda --help >/dev/null
  emulate bash test/programs/demo.sh build/release-cuda-emulated/examples/classifier \
    test_cuda_gives_the_results_of_the_cpu
}

# Without a GPU every one of these would skip, and pytest would be content.
check_python() {
  emulate "$venv/bin/python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'
  emulate ./run test python -q -s -m 'gpu and brief'
}

need wordnet-base
python_for test
emulate --selftest
emulate "$venv/bin/python" test/emugpu/test/torch_check.py
check_cpp
check_demo
check_python
