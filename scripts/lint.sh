#!/usr/bin/env bash
# Runs every linter, also after one has failed, and then names those that did.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

(($# == 0)) || misuse "lint takes no arguments, but got '$1'"

# Sets `files` to the project's files whose names match an extended regular expression.
find_files() {
  mapfile -t files < <(find . \( -path './build*' -o -path './.*' ! -path './.ci*' \) -prune \
    -o -type f -print | grep -E "$1" | sort)
}

failed=()
lint() {
  say "$1"
  "${@:2}" || failed+=("$1")
}

# It counts the warnings that it hides in system headers, which says nothing.
tidy() {
  run-clang-tidy -quiet -p build/tidy -j "$(nproc)" -extra-arg=-Wno-unknown-warning-option \
    '^(?!.*/(build/tidy|site-packages)/)' 2>&1 |
    sed -E '/warnings? generated\.$|^(.\[0m)?[^ ]*clang-tidy[^ ]* /d'
}

need_for dev
need make clang-format clang-tidy shellcheck
want libomp-dev

find_files '\.(cpp|hpp|h|cu|cuh|hip)$'
lint clang-format clang-format --dry-run --Werror "${files[@]}"

find_files '\.sh$|/(run|emugpu|nvidia-smi)$'
lint shellcheck shellcheck "${files[@]}"

python_for lint
find_files '\.pyi?$'
lint 'ruff format' "$venv/bin/ruff" format --no-cache --check "${files[@]}"
lint 'ruff check' "$venv/bin/ruff" check --no-cache "${files[@]}"

find_files '^\./(python|scripts|examples|kit|bench|test/emugpu/gpu_model)/.*\.pyi?$'
lint mypy "$venv/bin/python" -m mypy --strict --cache-dir build/mypy "${files[@]}"

configure dev -B build/tidy -DROWGRAD_PYTHON=ON "-DPython_EXECUTABLE=$venv/bin/python"
lint clang-tidy tidy
if [[ $(uname -m) == x86_64 ]] && test/emugpu/emugpu --cmake-args >/dev/null; then
  lint 'clang-tidy on the emulator' test/emugpu/emugpu --tidy
else
  say "skipping clang-tidy on the emulator, which needs x86-64 and the CUDA toolkit"
fi

if ((${#failed[@]} > 0)); then
  say "these found faults: ${failed[*]}"
  exit 1
fi
say "no faults found"
