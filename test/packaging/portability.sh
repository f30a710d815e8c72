#!/usr/bin/env bash
# Builds with another compiler, another Highway and for another processor. Every CPU kernel of each
# build must pass the self-test with the digest of the usual build. Needs Debian on x86-64.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/common.sh"
need_for release
need libhwy-dev clang libomp-dev g++-aarch64-linux-gnu qemu-user
build release --target rowgrad_command
# shellcheck source=test/programs/expect.sh
source "$root/test/programs/expect.sh"

selftest=(selftest --cases 120)
succeeds "$root/build/release/tools/rowgrad" "${selftest[@]}"
digest=$(grep '^digest: [0-9]' <<<"$output")

# build_command NAME [ARGUMENTS OF cmake]
build_command() {
  configure release -B "build/$1" -DROWGRAD_HIGHWAY=SYSTEM "${@:2}"
  succeeds cmake --build "$root/build/$1" --target rowgrad_command
}

# same_bits WHAT PATTERN COMMAND...: the build's `info` must match the pattern.
same_bits() {
  local kernel kernels
  succeeds "${@:3}" info
  prints "$2"
  kernels=$(awk '$2 == "cpu" && $4 == "available:" { print $1 }' <<<"$output")
  [[ -n $kernels ]] || fail "$1 has no CPU kernel"
  for kernel in $kernels; do
    succeeds "${@:3}" "${selftest[@]}" --backend "$kernel"
    prints "^$digest$"
    echo "portability: $kernel from $1 gives the same bits"
  done
}

check_clang_with_current_highway() {
  local prefix=$root/build/highway-current version
  from_conda_forge "$prefix" libhwy
  version=$(sed -n 's/^Version: //p' "$prefix/lib/pkgconfig/libhwy.pc")
  build_command clang -DCMAKE_CXX_COMPILER=clang++ -Dhwy_DIR="$prefix/lib/cmake/hwy"
  succeeds ldd "$root/build/clang/tools/rowgrad"
  prints "libhwy.* => $prefix/"
  same_bits "clang with Highway $version" '^build: .* Clang ' "$root/build/clang/tools/rowgrad"
}

# With package lists of its own, so that the system need not take on a second architecture.
unpack_highway_for_aarch64() {
  local package apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o Dir::State::Lists="$scratch" -o Dir::State::Status=/dev/null -o Dir::Cache="$scratch")
  "${apt[@]}" update 2>/dev/null || true
  succeeds "${apt[@]}" download libhwy-dev libhwy1
  for package in ./*.deb; do succeeds dpkg-deb --extract "$package" "$1"; done
}

# Every core that qemu offers has AES. So the program is told that this one has not, and must hold
# none of those instructions. Its arguments are what it is, and the program.
check_on_core_without_aes() {
  succeeds aarch64-linux-gnu-g++ -shared -fPIC -o without_aes.so \
    "$root/test/packaging/without_aes.cpp"
  same_bits "$1, under qemu," '^default kernel: cpu_neon$' qemu-aarch64 -cpu cortex-a53 \
    -L /usr/aarch64-linux-gnu -E "LD_PRELOAD=$PWD/without_aes.so" "$2"
  aarch64-linux-gnu-objdump --disassemble --no-show-raw-insn "$2" >listing
  grep -q -w fsqrt listing || fail "$1 cannot be disassembled"
  ! grep -P '\t(aes|sha1|sha256|pmull)' listing || fail "$1 needs the cryptographic extension"
}

check_aarch64() {
  local prefix=$root/build/highway-aarch64
  [[ -d $prefix ]] || unpack_highway_for_aarch64 "$prefix"
  build_command aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
    -Dhwy_DIR="$prefix/usr/lib/aarch64-linux-gnu/cmake/hwy"
  check_on_core_without_aes "GCC for aarch64" "$root/build/aarch64/tools/rowgrad"
}

# Only one file includes Highway, and there it needs only the headers. So that file is compiled
# again, with the flags of the clang build, and takes the place of GCC's.
check_clang_for_aarch64() {
  local compile link
  compile=$(ninja -C "$root/build/clang" -t commands rowgrad_command | grep 'vector_kernels.cpp$')
  link=$(ninja -C "$root/build/aarch64" -t commands rowgrad_command | tail -n 1)
  succeeds sh -c "${compile%% -MD *} --target=aarch64-linux-gnu -o kernels.o -c ${compile##* -c }"
  succeeds env -C "$root/build/aarch64" sh -c "${link/-o tools\/rowgrad/$PWD/kernels.o -o $PWD/mixed}"
  succeeds aarch64-linux-gnu-nm --demangle mixed
  prints N_NEON_WITHOUT_AES
  check_on_core_without_aes "clang for aarch64, with the current Highway" mixed
}

check_clang_with_current_highway
check_aarch64
check_clang_for_aarch64
