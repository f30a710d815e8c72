#!/usr/bin/env bash
# Builds everything for GPUs, which need not be here, and inspects what the compilers made.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
# shellcheck source=scripts/gpu-rocm.sh
source "$root/scripts/gpu-rocm.sh"

default_targets='sm_90 gfx90a gfx942 gfx1100'
build_folder=$root/build/gpu
tools=$root/build/gpu-tools

usage() {
  cat <<END
usage: ./run gpu-build [TARGETS]
       ./run gpu-build --rocm SUITE [--clang VERSION] [TARGETS]
       ./run gpu-build --list

Builds the library, tests, benchmarks and command in build/gpu, and prints each kernel's registers,
scratch and occupancy. It fails on a spill, on a row kernel without 16-byte loads, and on code that
would change the bits. It also runs the assembly for AMD's 64-lane GPUs, and fails unless that gives
the reference's bits with the tuned kernels ahead. With an untried compiler, what only costs speed is
a warning. TARGETS are architectures from --list, native or all; by default $default_targets.

With --rocm, it builds the library, the command and the GPU's checker against the ROCm headers of
Debian's SUITE, sid or experimental, with clang 19 or VERSION, by default for gfx942. It then loads
the command and inspects the kernels. Status 77 says that the headers or tools could not be had.
END
}

resolve() { cmake -DTARGETS="$*" -P "$root/cmake/GpuTargets.cmake"; }

fetch_device_libs() { from_conda_forge "$tools/rocm" --no-deps rocm-device-libs=6.4.3; }

find_cuda() {
  local nvcc release
  nvcc=$(PATH=$PATH:${CUDA_PATH:-/usr/local/cuda}/bin command -v "${CUDACXX:-nvcc}") || {
    say "please install the CUDA toolkit and put nvcc on the PATH, or name only gfx targets"
    exit 1
  }
  PATH=$PATH:$("$root/scripts/cuda-toolkit.sh" "$nvcc")/bin
  if ! has_command cuobjdump || ! has_command nvdisasm; then
    release=$("$nvcc" --version | sed -n 's/.*release \([0-9.]*\),.*/\1/p')
    from_conda_forge "$tools/cuda-$release" --no-deps cuda-{cuobjdump,nvdisasm}="$release"
    PATH=$PATH:$tools/cuda-$release/bin
  fi
}

# Where there is no ROCm, Debian's packages stand in: see cmake/debian/Hip.cmake.
find_hip() {
  [[ -z ${HIPCXX:-} && ! -x ${ROCM_PATH:-/opt/rocm}/llvm/bin/clang++ ]] || return 0
  need hipcc libamdhip64-dev librocprim-dev rocm-device-libs clang-22 lld-22 clang-tools-22
  fetch_device_libs
  # Also for targets that clang 15 knows: CMake cannot change a build folder's compiler.
  export HIPCXX=clang++-22
  options+=("-DROWGRAD_HIP_DEVICE_LIBS=$tools/rocm/lib/amdgcn/bitcode")
}

# That the build took the suite's headers, loads, and holds no sort that can hang.
check_rocm() {
  if grep -Eq ' /usr/include/(hip|rocprim)/' <(ninja -C "$build_folder" -t deps); then
    say "headers from /usr/include took the place of those in $ROCM_PATH"
    exit 1
  fi
  "$build_folder/tools/rowgrad" info | grep -E ' hip '
  bash "$root/test/platform/sort_kernels.sh" "$build_folder"
}

suite='' clang='' names=()
while (($# > 0)); do
  case $1 in
    -h | --help) usage && exit ;;
    --list)
      need cmake
      resolve all | tr ' ' '\n'
      exit
      ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    --rocm)
      [[ ${2:-} =~ ^[a-z]+$ ]] || misuse "--rocm needs a suite of Debian's, such as sid or experimental"
      suite=$2 default_targets=gfx942
      shift
      ;;
    --clang)
      [[ ${2:-} =~ ^[1-9][0-9]$ ]] || misuse "--clang needs a version, such as 19 or 22"
      clang=$2
      shift
      ;;
    *) names+=("$1") ;;
  esac
  shift
done
[[ -n $suite || -z $clang ]] || misuse "--clang goes with --rocm"

need cmake
targets=$(resolve "${names[*]:-$default_targets}") || exit 2
[[ -z $suite || $targets != *sm_* ]] || misuse "--rocm takes only gfx targets"
need_for gpu
need python3

options=("-DROWGRAD_GPU_TARGETS=$targets" -DROWGRAD_CUDA=OFF -DROWGRAD_HIP=OFF)
libraries=() goals=()
counter=$build_folder/test/cdna/cdna_counts
if [[ -n $suite ]]; then
  build dev --target cdna_counts
  counter=$root/build/dev/test/cdna/cdna_counts
  use_rocm "$suite" "${clang:=19}"
  build_folder=$root/build/rocm-$suite-$clang
  options+=(-DROWGRAD_BUILD_TESTS=OFF)
  goals=(--target rowgrad_command rowgrad_gpu_check)
fi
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

say "building in ${build_folder#"$root/"}"
configure gpu -B "$build_folder" "${options[@]}"
# More jobs than cores only blur the compile times in the report.
cmake --build "$build_folder" "${goals[@]}" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" >&2
[[ -z $suite ]] || check_rocm
PYTHONPATH=$root/scripts python3 -B -m device_code "$build_folder" "${libraries[@]}" \
  --counter "$counter"
say "built for $targets${suite:+ with ROCm $rocm_version and clang $clang} in $SECONDS s, and no \
kernel has a fault"
