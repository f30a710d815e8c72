#!/usr/bin/env bash
# Builds and runs examples/quickstart in each way that a project can take rowgrad. The kernels come
# from build/release, or from ccache's copy of that build.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/common.sh"
need_for release
need pkg-config libhwy-dev
build release
# shellcheck source=test/programs/expect.sh
source "$root/test/programs/expect.sh"

export CMAKE_GENERATOR=Ninja
example=$root/examples/quickstart
cxx=("${CXX:-c++}" -std=c++17 -Wall -Wextra -Wpedantic -Werror)

passed() { echo "packaging: $* works"; }

trains() {
  succeeds "$@"
  prints '^outputs 1\.00 and 1\.00$'
}

# The tree is moved after it is installed, so that a path from the install cannot help.
check_install() {
  local kind=$1 build=$2 prefix=$scratch/$1 flags
  succeeds cmake --install "$build" --prefix "$scratch/staging"
  mv "$scratch/staging" "$prefix"
  succeeds "$prefix/bin/rowgrad" info
  prints "^build: .* $kind library"
  prints '^default kernel: cpu_'

  succeeds cmake -S "$example" -B "find-$kind" -DCMAKE_PREFIX_PATH="$prefix"
  succeeds cmake --build "find-$kind"
  trains "find-$kind/quickstart"
  omits Highway
  passed "find_package of the $kind library"

  local -x PKG_CONFIG_PATH
  PKG_CONFIG_PATH=$(dirname "$(find "$prefix" -name rowgrad.pc)")
  read -ra flags <<<"$(pkg-config --cflags --libs rowgrad)"
  succeeds "${cxx[@]}" "$example/main.cpp" "${flags[@]}" -o "pc-$kind"
  trains env LD_LIBRARY_PATH="$(pkg-config --variable=libdir rowgrad)" "./pc-$kind"
  passed "pkg-config for the $kind library"

  if [[ $kind == static ]]; then
    succeeds "${cxx[@]}" -shared -fPIC "$example/main.cpp" "${flags[@]}" -Wl,-z,defs,-z,text \
      -o libwhole.so
    succeeds "${cxx[@]}" "$scratch/libwhole.so" -o from-shared-object
    trains ./from-shared-object
    passed "the static library inside a shared object"
  fi
}

check_install static "$root/build/release"

succeeds cmake -S "$root" --preset release -B "$root/build/shared" -DBUILD_SHARED_LIBS=ON \
  -DROWGRAD_BUILD_EXAMPLES=OFF
succeeds cmake --build "$root/build/shared"
check_install shared "$root/build/shared"

configure_without_highway() {
  succeeds cmake -S "$root/test/packaging/parent" -B parent "$@"
  prints '^CMake Warning'
  prints 'without Highway'
}

configure_without_highway -DROWGRAD_HIGHWAY=OFF
configure_without_highway -DROWGRAD_HIGHWAY=AUTO -DCMAKE_DISABLE_FIND_PACKAGE_hwy=ON \
  -DROWGRAD_HIGHWAY_URL="file://$scratch/absent.tar.gz"
prints 'download failed'
succeeds cmake --build parent
trains parent/quickstart
(($(grep -c Highway <<<"$output") == 1)) || fail "it should warn once that Highway is missing"
passed "add_subdirectory, without Highway"
