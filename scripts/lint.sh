#!/usr/bin/env bash
# Runs every linter, also after one has failed, and then names those that did.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

if (($# > 0)); then
  say "lint takes no arguments, but got '$1'"
  exit 2
fi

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
  run-clang-tidy -quiet -p build/dev -j "$(nproc)" -extra-arg=-Wno-unknown-warning-option \
    '^(?!.*/build/dev/)' 2>&1 | sed -E '/warnings? generated\.$|^(.\[0m)?[^ ]*clang-tidy[^ ]* /d'
}

need_for dev
need clang-format clang-tidy shellcheck
want libomp-dev

find_files '\.(cpp|hpp|h|cu|cuh|hip)$'
lint clang-format clang-format --dry-run --Werror "${files[@]}"

find_files '\.sh$|/run$'
lint shellcheck shellcheck "${files[@]}"

find_files '\.pyi?$'
if ((${#files[@]} > 0)); then
  need python3-venv
  [[ -x build/lint/bin/pip ]] || python3 -m venv build/lint
  build/lint/bin/pip install --quiet --disable-pip-version-check 'ruff==0.14.*' 'mypy==1.18.*'
  lint 'ruff format' build/lint/bin/ruff format --no-cache --check "${files[@]}"
  lint 'ruff check' build/lint/bin/ruff check --no-cache "${files[@]}"
  lint mypy build/lint/bin/mypy --cache-dir build/lint/mypy "${files[@]}"
fi

configure dev
lint clang-tidy tidy

if ((${#failed[@]} > 0)); then
  say "these found faults: ${failed[*]}"
  exit 1
fi
say "no faults found"
