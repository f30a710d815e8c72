#!/usr/bin/env bash
# Compares rowgrad's CUDA kernels with FBGEMM's, by the emulator's counts and its model of an H100.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

is_emulated || exec "$root/run" emulate "$root/scripts/gpu-model.sh" "$@"

need_for release
python_for test
python_for_cuda
install_package
PYTHONPATH=$root:$root/test/emugpu exec env -u ROWGRAD_BACKEND "$venv/bin/python" -B -m gpu_model "$@"
