# shellcheck shell=bash
# For gpu-build.sh: a ROCm to compile and link against, on a machine that has none. Its headers are
# those of a later Debian suite, and its runtime is conda-forge's, which has no headers.
# shellcheck disable=SC2154 # root and tools are the caller's

# The status that ctest and automake take for a skip.
unavailable() { say "skipped: $1" && exit 77; }

# download_headers SUITE FOLDER: with a state of its own, so the system's apt never sees the suite.
download_headers() {
  local release mirror
  release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
  # shellcheck disable=SC2016 # apt expands it
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $release" | head -n 1)
  [[ -n $mirror ]] || return 1
  mkdir -p "$2/lists/partial"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" >"$2/list"
  local apt=(timeout 120 env -C "$2" apt-get -qq -o "Dir::Etc::SourceList=$2/list"
    -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$2/lists" -o Dir::State::status=/dev/null
    -o "Dir::Cache=$2" -o Acquire::Languages=none -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update >&2 && "${apt[@]}" download libamdhip64-dev librocprim-dev >&2
}

# make_rocm SUITE: once. Sets ROCM_PATH.
make_rocm() {
  export ROCM_PATH=$tools/rocm-$1
  [[ ! -e $ROCM_PATH/.has-headers ]] || return 0
  local downloads=$tools/downloads-$1 package
  has_command apt-get || unavailable "the ROCm headers of Debian's $1 need apt-get"
  has_command micromamba || unavailable "ROCm's runtime from conda-forge needs micromamba"
  rm -rf "$downloads"
  download_headers "$1" "$downloads" || unavailable "Debian's $1 gave no ROCm headers"
  from_conda_forge "$ROCM_PATH" hip-runtime-amd=6.3.3 || unavailable "conda-forge gave no HIP runtime"
  for package in "$downloads"/*.deb; do dpkg -x "$package" "$downloads"; done
  cp -r "$downloads"/usr/{include,share} "$ROCM_PATH"
  cp "$root/cmake/debian/hip-config.cmake" "$ROCM_PATH/lib/cmake/hip"
  ln -sfn ../rocm/lib/amdgcn "$ROCM_PATH/amdgcn"
  rm -rf "$downloads"
  touch "$ROCM_PATH/.has-headers"
}

# use_rocm SUITE CLANG
use_rocm() {
  find_missing "clang-$2" "lld-$2" "clang-tools-$2" "libclang-rt-$2-dev"
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}" ||
    unavailable "these could not be installed (named as in Debian): ${missing[*]}"
  make_rocm "$1"
  fetch_device_libs || unavailable "conda-forge gave no device libraries"
  export HIPCXX=clang++-$2
  # The runtime needs the newer libstdc++ that lies beside it.
  export LDFLAGS="\"-L$ROCM_PATH/lib\" \"-Wl,-rpath,$ROCM_PATH/lib\" ${LDFLAGS:-}"
  rocm_version=$(sed -nE 's/^HIP_VERSION_M(AJ|IN)OR=//p' "$ROCM_PATH/share/hip/version" | paste -sd .)
  # No release of ROCm pairs these two.
  if (($2 >= 22 && ${rocm_version%.*} < 7)); then
    export HIPFLAGS="-include \"$root/cmake/debian/wave_size.h\" ${HIPFLAGS:-}"
  fi
}
