#!/usr/bin/env bash
# Installs TorchRec and the package, and trains the DLRM example on two ranks of this machine.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
cd "$root"

need_for release
python_for test
install_package
enable_fbgemm_jit

if [[ ${1:-} == -h || ${1:-} == --help ]]; then
  exec "$venv/bin/python" -B -m examples.dlrm.sharded --help
fi
# The ranks share the cores, and talk over loopback on a free port.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((($(nproc) + 1) / 2))}
export GLOO_SOCKET_IFNAME=lo PYTHONDONTWRITEBYTECODE=1
# This module is torchrun.
exec "$venv/bin/python" -m torch.distributed.run --nproc-per-node=2 \
  --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 \
  -m -- examples.dlrm.sharded "$@"
