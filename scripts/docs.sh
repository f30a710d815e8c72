#!/usr/bin/env bash
# Checks the manual's links and that every public name is documented, and builds the site.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

[[ $# == 0 || $* == --selftest ]] || misuse "docs takes only --selftest, but got '$*'"

need doxygen
python_for docs
python=(env -u ROWGRAD_BACKEND PYTHONPATH="$root/scripts" "$venv/bin/python")
(($# == 0)) || exec "${python[@]}" -m pytest -q test/docs

# The Python reference is read from the installed package.
need_for release
install_package
"${python[@]}" -m docs_site "$root" build/docs
say "the site is in build/docs: open build/docs/index.html"
