#!/usr/bin/env bash
# Builds everything for GPUs, which need not be here, and inspects what the compilers made.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

default_targets='sm_90 gfx90a gfx942 gfx1100'
build_folder=$root/build/gpu
tools=$root/build/gpu-tools

usage() {
  cat <<END
usage: ./run gpu-build [TARGETS]
       ./run gpu-build --list

Builds the library, tests, benchmarks and command in build/gpu, and prints each kernel's registers,
scratch and occupancy. It fails on a spill, on a row kernel without 16-byte loads, and on code that
would change the bits. It also compares the tuned HIP kernel with the shared one. TARGETS are
architectures from --list, native or all; by default $default_targets.
END
}

resolve() { cmake -DTARGETS="$*" -P "$root/cmake/GpuTargets.cmake"; }

# from_conda_forge NAME PACKAGES...: installs them in $tools/NAME, once.
from_conda_forge() {
  local prefix=$tools/$1
  [[ ! -e $prefix/.complete ]] || return 0
  has_command micromamba || {
    say "please install micromamba, which fetches these from conda-forge: ${*:2}"
    exit 1
  }
  say "installing from conda-forge in ${prefix#"$root/"}: ${*:2}"
  rm -rf "$prefix"
  micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "${@:2}" >&2
  touch "$prefix/.complete"
}

find_cuda() {
  local nvcc release
  nvcc=$(PATH=$PATH:${CUDA_PATH:-/usr/local/cuda}/bin command -v "${CUDACXX:-nvcc}") || {
    say "please install the CUDA toolkit and put nvcc on the PATH, or name only gfx targets"
    exit 1
  }
  PATH=$PATH:$(dirname "$nvcc")
  if ! has_command cuobjdump || ! has_command nvdisasm; then
    release=$("$nvcc" --version | sed -n 's/.*release \([0-9.]*\),.*/\1/p')
    from_conda_forge "cuda-$release" --no-deps "cuda-cuobjdump=$release" "cuda-nvdisasm=$release"
    PATH=$PATH:$tools/cuda-$release/bin
  fi
}

# Where there is no ROCm, Debian's packages stand in: see cmake/debian/Hip.cmake.
find_hip() {
  [[ -z ${HIPCXX:-} && ! -x ${ROCM_PATH:-/opt/rocm}/llvm/bin/clang++ ]] || return 0
  need hipcc libamdhip64-dev librocprim-dev rocm-device-libs clang-22 lld-22 clang-tools-22
  from_conda_forge rocm --no-deps rocm-device-libs=6.4.3
  # Also for targets that clang 15 knows: CMake cannot change a build folder's compiler.
  export HIPCXX=clang++-22
  options+=("-DROWGRAD_HIP_DEVICE_LIBS=$tools/rocm/lib/amdgcn/bitcode")
}

case ${1:-} in
  -h | --help)
    usage
    exit
    ;;
  --list)
    need cmake
    resolve all | tr ' ' '\n'
    exit
    ;;
esac

need cmake
targets=$(resolve "${*:-$default_targets}") || exit 2
need_for gpu
need python3

options=("-DROWGRAD_GPU_TARGETS=$targets" -DROWGRAD_CUDA=OFF -DROWGRAD_HIP=OFF)
libraries=()
if [[ $targets == *sm_* ]]; then
  find_cuda
  options+=(-DROWGRAD_CUDA=ON "-DROWGRAD_CUOBJDUMP=$(command -v cuobjdump)")
  libraries+=(rowgrad_cuda_objects)
fi
if [[ $targets == *gfx* ]]; then
  find_hip
  options+=(-DROWGRAD_HIP=ON -DROWGRAD_HIP_BACKWARD=ON)
  libraries+=(rowgrad_hip_objects rowgrad_hip_tuned_objects)
fi

configure gpu "${options[@]}"
# More jobs than cores only blur the compile times in the report.
build gpu --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
PYTHONPATH=$root/scripts python3 -B -m device_code "$build_folder" "${libraries[@]}"
say "built for $targets in $SECONDS s, and no kernel has a fault"
