#!/usr/bin/env bash
# Installs what ./run gpu-build left in build/gpu, and uses it from plain C++ programs. On a machine
# without a GPU, everything that needs one must say so.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/common.sh"
need pkg-config
# shellcheck source=test/programs/expect.sh
source "$root/test/programs/expect.sh"

export CMAKE_GENERATOR=Ninja
build=$root/build/gpu
consumer=$root/test/packaging/gpu
prefix=$scratch/prefix
cxx=("${CXX:-c++}" -std=c++17 -Wall -Wextra -Werror)
# No GPU is used, also where there is one.
export CUDA_VISIBLE_DEVICES=-1 HIP_VISIBLE_DEVICES=-1

succeeds cmake --install "$build" --prefix "$scratch/staging"
mv "$scratch/staging" "$prefix"
PKG_CONFIG_PATH=$(dirname "$(find "$prefix" -name rowgrad.pc)")
export PKG_CONFIG_PATH

# check_platform NAME VENDOR
check_platform() {
  local platform=$1 advice="no $2 (GPU )?(driver.*; install|is visible; check)" flags
  succeeds "$prefix/bin/rowgrad" info
  prints " $platform .*not available: $advice"
  refuses "'$platform' is not available: $advice" \
    "$prefix/bin/rowgrad" selftest --backend "$platform"

  succeeds "$build/test/behaviour_tests" "--gtest_filter=*/*$platform*"
  prints "$advice"
  prints '^\[  PASSED  \] 0 tests'
  prints '^\[  SKIPPED \] [1-9][0-9]* tests'
  echo "packaging: without a GPU, $platform says why, and its tests skip"

  succeeds cmake -S "$consumer" -B "find-$platform" -DCMAKE_PREFIX_PATH="$prefix" \
    -DPLATFORM="$platform"
  succeeds cmake --build "find-$platform"
  read -ra flags <<<"$(pkg-config --cflags --libs "rowgrad-$platform")"
  succeeds "${cxx[@]}" "$consumer/$platform.cpp" "${flags[@]}" -o "pc-$platform"
  for program in "find-$platform/consumer" "./pc-$platform"; do
    succeeds "$program"
    prints "^stream: ${platform}Error"
    prints "^rowgrad: .*$advice"
  done
  echo "packaging: find_package and pkg-config work for $platform"
}

check_platform cuda NVIDIA
check_platform hip AMD

# A program that wants only the CPU must not have to know of the GPUs.
example=$root/examples/quickstart
succeeds cmake -S "$example" -B find-cpu -DCMAKE_PREFIX_PATH="$prefix"
succeeds cmake --build find-cpu
read -ra flags <<<"$(pkg-config --cflags --libs rowgrad)"
succeeds "${cxx[@]}" "$example/main.cpp" "${flags[@]}" -o pc-cpu
for program in find-cpu/quickstart ./pc-cpu; do
  succeeds "$program"
  prints '^outputs 1\.00 and 1\.00$'
done
echo "packaging: the GPU build serves a CPU program"
