#!/usr/bin/env bash
# usage: device_code.sh BUILD PLATFORM TARGETS...
# Each check of scripts/device_code must find its own wrong kernel, on every target.
build=$1 platform=$2
# shellcheck source=test/programs/expect.sh
source "$(dirname "${BASH_SOURCE[0]}")/../programs/expect.sh"

inspect() { PYTHONPATH=$root/scripts python3 -B -m device_code "$build" "$@"; }

refuses '^FAULT' inspect "wrong_kernels_$platform"
for target in "${@:3}"; do
  prints "^FAULT $target: Loop<OnStack.* uses the stack"
  prints "^FAULT $target: Loop<Spills.* spills"
  prints "^FAULT $target: Loop<Exact, 4,.* 16 bytes"
  prints "^FAULT $target: WideButNoRow .* 16 bytes"
  prints "^FAULT $target: NoLoop .* 16 bytes"
  prints "^FAULT $target: Loop<Fused.* fuse"
  prints "^FAULT $target: Loop<QuickDivide.* divides approximately"
  prints "^FAULT $target: Loop<QuickRoot.* approximate square root"
  prints "^FAULT $target: Loop<CarelessHalf.* nearest fp16"
  prints "^FAULT $target: Loop<FloatAtomic.* atomically"
done
prints '^  Loop<Exact, 16,'
omits '^FAULT .*(Loop<Exact, 16,|budget)'
omits '^FAULT .*Loop<FloatAtomic.* (fuse|approximate)'

refuses '^FAULT' inspect "wrong_flags_$platform" --megabytes 0.001
for target in "${@:3}"; do
  for fault in fuse 'divides approximately' 'approximate square root' 'flushes subnormals'; do
    prints "^FAULT $target: Loop<Exact, 16,.* $fault"
  done
  prints "^FAULT $target: .* over the budget"
done
