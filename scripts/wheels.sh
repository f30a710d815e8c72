#!/usr/bin/env bash
# Builds the one wheel that serves every Python from 3.10 on, and every Linux from glibc 2.28 on.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

usage() {
  cat <<'END'
usage: ./run wheels [TARGETS]

Builds build/dist/rowgrad-VERSION-cp310-abi3-manylinux_2_28_x86_64.whl, with the CPU back end, and
with CUDA for the targets, such as sm_90. By default it takes every NVIDIA target that rowgrad lists.

It needs Debian 12 on x86-64, the CUDA toolkit and micromamba, but no GPU.
test/packaging/wheel.sh tests the result.
END
}

platform=manylinux_2_28_x86_64
work=$root/build/manylinux
tools=$work/tools
python=$tools/bin/python

# The wheel may ask only for what an old system has. So conda-forge's GCC compiles it against glibc
# 2.28, and it links the libstdc++ of GCC 7. The few functions that are newer than that come from
# the static library, which is how the compilers in the manylinux images work too. The rest of
# libstdc++ has to stay shared, since exceptions pass between rowgrad and other libraries.
use_old_system_libraries() {
  from_conda_forge "$tools" gxx_impl_linux-64=12 sysroot_linux-64=2.28 python=3.10 'pip>=25.1'
  from_conda_forge "$work/old" --no-deps libstdcxx-ng=7
  mkdir -p "$work/link"
  echo "INPUT(\"$work/old/lib/libstdc++.so.6\" -l:libstdc++.a)" >"$work/link/libstdc++.so"
  export CXX=$tools/bin/x86_64-conda-linux-gnu-g++
  export CUDAHOSTCXX=$CXX LDFLAGS="-L$work/link -Wl,--exclude-libs,libstdc++.a"
  # Flags for this machine, such as -march=native, must not reach other people's.
  unset CXXFLAGS CUDAFLAGS CMAKE_ARGS
}

# conda-forge's Highway needs too new a libgcc, and Debian's does not. It is copied, because
# /usr/include would bring the headers of this machine's glibc along.
copy_highway() {
  mkdir -p "$work/highway"
  (cd / && cp --archive --update --parents usr/include/hwy \
    usr/lib/x86_64-linux-gnu/{libhwy*,cmake/hwy} "$work/highway")
}

# compile TARGETS FOLDER
compile() {
  python_for_building "$tools"
  "$python" -m pip install --quiet --group "$root/pyproject.toml:wheels"
  say "building for $1 in build/manylinux"
  ROWGRAD_CUDA=ON ROWGRAD_HIP=OFF ROWGRAD_GPU_TARGETS=$1 "$python" -m pip wheel --quiet --no-deps \
    --no-build-isolation --wheel-dir "$2" -C "build-dir=$work/build" -C wheel.py-api=cp310 \
    -C cmake.define.ROWGRAD_HIGHWAY=SYSTEM \
    -C "cmake.define.hwy_DIR=$work/highway/usr/lib/x86_64-linux-gnu/cmake/hwy" "$root"
}

# copy_first DESTINATION FILE...: the first of the files that exists.
copy_first() {
  local file
  for file in "${@:2}"; do [[ -r $file ]] && cp "$file" "$1" && return; done
  say "cannot find ${1##*/}, which the wheel must carry; looked for ${*:2}"
  exit 1
}

# add_licences FOLDER: those of the code that is compiled into the wheel. CMake adds Highway's
# notice, which refers to the Apache licence.
add_licences() {
  local cuda
  cuda=$("$root/scripts/cuda-toolkit.sh" "$work/build")
  copy_first "$1/LICENSE.apache-2.0" /usr/share/common-licenses/Apache-2.0
  copy_first "$1/LICENSE.nanobind" "$tools"/lib/python3.10/site-packages/nanobind-*/licenses/LICENSE
  copy_first "$1/LICENSE.libstdc++" "$tools"/share/licenses/libstdc++/*
  copy_first "$1/LICENSE.cuda" "$cuda/EULA.txt" "$cuda"/dist-info/*cuda_runtime*/licenses/License.txt
  # CUB's is the comment that opens its headers.
  copy_first "$1/LICENSE.cub" "$cuda"/include/{cccl/,}cub/device/device_radix_sort.cuh
  sed -i '/^$/Q' "$1/LICENSE.cub"
}

# amend WHEEL FOLDER: makes the changes by which this wheel differs from that of `pip install`.
amend() {
  local files=$scratch/files
  "$python" -m wheel unpack --dest "$files" "$1" >/dev/null
  files=$(echo "$files"/rowgrad-*)
  # The version is that of the interface which nanobind 3.1 compiles against.
  sed -i '0,/^Requires-Dist:/s//Requires-Dist: nanobind-backend>=1.0\n&/' \
    "$files"/*.dist-info/METADATA
  # auditwheel brings it back under a name that no other package's Highway has.
  rm "$files"/rowgrad/lib/libhwy*
  add_licences "$files/rowgrad/lib"
  mkdir "$2"
  "$python" -m wheel pack --dest-dir "$2" "$files" >/dev/null
}

for argument; do
  case $argument in
    -h | --help) usage && exit ;;
    sm_*) ;;
    *) misuse "wheels takes NVIDIA targets such as sm_90, but got '$argument'" ;;
  esac
done
[[ $(uname -sm) == 'Linux x86_64' ]] || misuse "wheels can be built only on Linux for x86-64"
need_for release
need libhwy-dev
targets=$(cmake "-DTARGETS=${*:-all}" -P "$root/cmake/GpuTargets.cmake" | grep -o 'sm_[0-9]*' | xargs)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

use_old_system_libraries
copy_highway
compile "$targets" "$scratch/compiled"
amend "$scratch"/compiled/*.whl "$scratch/amended"
PATH=$tools/bin:$PATH auditwheel repair --plat "$platform" --only-plat \
  --wheel-dir "$scratch/repaired" "$scratch"/amended/*.whl
"$tools/bin/abi3audit" --strict --summary "$scratch"/repaired/*.whl

mkdir -p "$root/build/dist"
rm -f "$root"/build/dist/rowgrad-*.whl
mv "$scratch"/repaired/*.whl "$root/build/dist"
ls "$root"/build/dist/rowgrad-*.whl
