#!/usr/bin/env bash
# Builds the command and the package, and records what is new in their public interface.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

need_for release
build release --target rowgrad_command
python_for test
install_package
exec env -u PYTHONPATH -u ROWGRAD_BACKEND "$venv/bin/python" "$root/test/interface/record.py" \
  "$root/build/release/tools/rowgrad" "$@"
