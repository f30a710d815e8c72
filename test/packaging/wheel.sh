#!/usr/bin/env bash
# Installs the wheel that ./run wheels left in build/dist, in fresh environments of two versions of
# Python, and uses it as someone would who has no compiler and no GPU driver.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/common.sh"
need_for release
python_for test
python_for_oldest_torch
# shellcheck source=test/programs/expect.sh
source "$root/test/programs/expect.sh"
unset PYTHONPATH
export CUDA_VISIBLE_DEVICES=-1 CMAKE_GENERATOR=Ninja

wheel=$(echo "$root"/build/dist/rowgrad-*-cp310-abi3-manylinux_2_28_x86_64.whl)
[[ -r $wheel ]] || fail "there is no wheel in build/dist; build it with ./run wheels"
no_gpu='no NVIDIA (GPU )?(driver.*; install|is visible; check)'
pytest=(-m pytest -q -o "cache_dir=$scratch/cache")

site_of() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

without_compiler() { env -i HOME="$scratch" PATH="$scratch/nothing" CUDA_VISIBLE_DEVICES=-1 "$@"; }

# install_fresh NAME BASE: the new environment borrows torch from BASE, which saves 5 GB. It gets
# neither rowgrad nor nanobind from there, so pip has to find what the wheel says that it needs.
install_fresh() {
  succeeds "$2/bin/python" -m venv --without-pip "$1"
  find "$(site_of "$2")" -mindepth 1 -maxdepth 1 ! -name 'rowgrad*' ! -name 'nanobind*' \
    -exec ln -s -t "$(site_of "$1")" {} +
  succeeds env PATH="$scratch/nothing" "$1/bin/python" -m pip install --only-binary :all: "$wheel"
}

# check_use NAME
check_use() {
  local python=$scratch/$1/bin/python
  succeeds without_compiler "$python" "$root/test/packaging/train.py"
  prints "^$scratch/$1/.*/__init__.py trains$"
  prints '^the CPU has its tuned kernels$'

  succeeds without_compiler "$python" "${pytest[@]}" "$root"/test/interface/test_checkpoint_v1.py

  succeeds without_compiler "$python" "$root/test/packaging/load_gpu.py" cuda
  prints "^after: .*$no_gpu"
  echo "packaging: under $("$python" --version), the wheel trains to the recorded bits and loads CUDA"
}

check_contents() {
  local package licence
  package=$(site_of usual)/rowgrad
  for licence in apache-2.0 cub cuda highway libstdc++ nanobind; do
    [[ -s $package/lib/LICENSE.$licence ]] || fail "the wheel lacks LICENSE.$licence"
  done
  succeeds readelf --dynamic "$package"/*.so "$package"/lib/*.so
  prints 'R(UN)?PATH.*ORIGIN'
  omits 'R(UN)?PATH.*(\[|:)/'
  succeeds ldd "$package"/*.so
  prints "libhwy-.* => $package/"
  omits 'omp|torch|cudart|not found'
}

# The system's compiler is not the wheel's. The program catches an exception from the wheel's library.
check_extensions() {
  succeeds usual/bin/python "${pytest[@]}" "$root/test/python/test_extension.py" -k 'not cmake'
  omits skipped
  succeeds cmake -S "$root/test/packaging/gpu" -B consumer -DPLATFORM=cuda \
    "-Drowgrad_DIR=$(usual/bin/python -m rowgrad --cmake-dir)"
  succeeds cmake --build consumer
  succeeds consumer/consumer
  prints "^rowgrad: .*$no_gpu"
  echo "packaging: extensions link the wheel's library"
}

# With the loader and libraries that the wheel was linked against, in place of this machine's.
check_on_old_system() {
  local built=$root/build/manylinux
  local glibc=$built/tools/x86_64-conda-linux-gnu/sysroot/lib64
  local python=(LD_PRELOAD="$built/old/lib/libstdc++.so.6" PYTHONPATH="$(site_of oldest)"
    "$glibc/ld-linux-x86-64.so.2" --library-path "$glibc:$oldest/lib" "$oldest/bin/python")
  succeeds without_compiler "${python[@]}" -c 'import os; print(os.confstr("CS_GNU_LIBC_VERSION"))'
  prints '^glibc 2.28$'
  # Folders of tables use the part of libstdc++ that the wheel has to bring along.
  succeeds without_compiler "${python[@]}" "${pytest[@]}" "$root/test/interface/test_stored.py" \
    -k 'not dtensor and not fsdp2'
  succeeds without_compiler "${python[@]}" "$root/test/packaging/load_gpu.py" cuda
  prints "^after: .*$no_gpu"
  echo "packaging: the wheel works with glibc 2.28 and the libstdc++ of GCC 7"
}

install_fresh usual "$venv"
install_fresh oldest "$oldest"
check_use usual
check_use oldest
check_contents
check_extensions
check_on_old_system

# The tests that lean most on torch's internals, under the oldest Python and torch.
oldest/bin/python "${pytest[@]}" -k 'not inductor' \
  "$root"/test/python/test_{any_tensor,gradient_handling,gradient_routes}.py \
  "$root"/test/python/test_{ownership,random_programs,torch_private}.py
