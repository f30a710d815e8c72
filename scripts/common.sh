# shellcheck shell=bash
# What the project's scripts share: finding or installing packages, and building a preset.
# All of it prints to standard error, which leaves standard output to the program that is run.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

say() { echo "run: $*" >&2; }

misuse() { say "$1" && exit 2; }

has_command() { command -v "$1" >/dev/null; }

has_header() { echo "#include <$1>" | "${CXX:-c++}" -E -x c++ - &>/dev/null; }

# Looks for what a Debian package provides, so that a copy from elsewhere counts too.
has_package() {
  case $1 in
    g++) has_command "${CXX:-c++}" ;;
    g++-aarch64-linux-gnu) has_command aarch64-linux-gnu-g++ ;;
    qemu-user) has_command qemu-aarch64 ;;
    libclang-rt-dev) has_command clang && compgen -G "$(clang -print-runtime-dir)/*fuzzer*" >/dev/null ;;
    ninja-build) has_command ninja ;;
    libhwy-dev) has_header hwy/base.h ;;
    libicu-dev) has_header unicode/normalizer2.h ;;
    libgtest-dev) has_header gtest/gtest.h ;;
    libgmock-dev) has_header gmock/gmock.h ;;
    libbenchmark-dev) has_header benchmark/benchmark.h ;;
    libboost-context-dev) has_header boost/context/fiber.hpp ;;
    libamdhip64-dev) [[ -r /usr/include/hip/hip_version.h ]] ;;
    librocprim-dev) [[ -r /usr/include/rocprim/rocprim.hpp ]] ;;
    rocm-device-libs) compgen -G '/usr/lib/*/amdgcn/bitcode/ocml.bc' >/dev/null ;;
    lld-*) has_command "ld.$1" ;;
    clang-tools-*) has_command "clang-offload-bundler-${1##*-}" ;;
    libclang-rt-*-dev) compgen -G "/usr/lib/llvm-${1//[^0-9]/}/lib/clang/*/lib/*/*builtins*" >/dev/null ;;
    libomp-dev) compgen -G '/usr/lib*/llvm-*/lib/clang/*/include/omp.h' >/dev/null ;;
    python3-dev) [[ -r $(python3 -c 'import sysconfig as s; print(s.get_path("include"))')/Python.h ]] ;;
    python3-venv) python3 -c 'import ensurepip' &>/dev/null ;;
    wordnet-base) [[ -r ${WNSEARCHDIR:-/usr/share/wordnet}/data.noun ]] ;;
    *) has_command "$1" ;;
  esac
}

# Sets `missing` to those of the packages that are not there.
find_missing() {
  missing=()
  local package
  for package; do has_package "$package" || missing+=("$package"); done
}

apt_install() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  has_command apt-get || return 1
  if ((EUID != 0)); then
    has_command sudo || return 1
    apt=(sudo "${apt[@]}")
  fi
  # apt waits only for some of its locks, and CI runs scripts side by side.
  apt=(flock "$root/scripts/common.sh" "${apt[@]}")
  say "installing with apt-get: $*"
  # One unreachable source fails the update, and the install may well work without it.
  [[ -n ${apt_updated:-} ]] || "${apt[@]}" update >&2 || true
  apt_updated=1
  "${apt[@]}" install -y --no-install-recommends "$@" >&2
}

# Packages without which the command stops.
need() {
  find_missing "$@"
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}" || {
    say "please install these (named as in Debian), then try again: ${missing[*]}"
    exit 1
  }
}

# Packages that the command can do without.
want() {
  find_missing "$@"
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}" ||
    say "going on without these (named as in Debian): ${missing[*]}"
}

# The packages of a preset.
need_for() {
  local packages=(g++ cmake ninja-build)
  [[ $1 == release ]] || packages+=(libgtest-dev libgmock-dev libbenchmark-dev libboost-context-dev)
  [[ $1 != asan ]] || packages+=(clang libclang-rt-dev libomp-dev)
  need "${packages[@]}"
  want libhwy-dev ccache
  # The presets compile the same kernels, which take most of a build.
  if has_command ccache; then
    export CMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER-ccache}
    export CMAKE_CUDA_COMPILER_LAUNCHER=${CMAKE_CUDA_COMPILER_LAUNCHER-ccache}
    # With relative paths, a copy of the source finds them too if it builds in its own build/NAME.
    export CCACHE_BASEDIR=${CCACHE_BASEDIR-$root}
    # pip would call it g++, which to ccache is another compiler.
    export CXX=${CXX:-c++}
  fi
}

venv=$root/build/python
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# python_for_building FOLDER: a virtual environment with the packages that a wheel's build requires.
python_for_building() {
  need python3 python3-venv python3-dev
  [[ -x $1/bin/pip ]] || python3 -m venv "$1"
  grep -m 1 '^requires = ' "$root/pyproject.toml" | grep -o '"[^"]*"' |
    xargs "$1/bin/pip" install --quiet >&2
}

# python_for GROUP: $venv, with a dependency group of pyproject.toml as well.
python_for() {
  python_for_building "$venv"
  say "checking the Python packages for $1 in build/python (torch takes 5 GB)"
  "$venv/bin/pip" install --quiet 'pip>=25.1' >&2
  "$venv/bin/pip" install --quiet --group "$root/pyproject.toml:$1" >&2
  "$venv/bin/pip" install --quiet --no-deps --group "$root/pyproject.toml:without-dependencies" >&2
}

# from_conda_forge FOLDER [PACKAGES, AND OPTIONS OF micromamba]: does nothing if they are there.
from_conda_forge() {
  local record=$1/packages.txt
  [[ -r $record && $(<"$record") == "${*:2}" ]] && return
  has_command micromamba || {
    say "please install micromamba, which fetches these from conda-forge: ${*:2}"
    exit 1
  }
  say "installing from conda-forge in ${1#"$root"/}: ${*:2}"
  rm -rf "$1"
  micromamba create --quiet --yes --prefix "$1" -c conda-forge "${@:2}" >&2 &&
    echo "${*:2}" >"$record"
}

# build/oldest-torch: the oldest Python and torch that the package declares, with none of the
# optional packages.
oldest=$root/build/oldest-torch
python_for_oldest_torch() {
  from_conda_forge "$oldest" python=3.10 'pip>=25.1'
  say "checking the Python packages in build/oldest-torch (6 GB)"
  "$oldest/bin/python" -m pip install --quiet --no-compile \
    --group "$root/pyproject.toml:oldest-torch" >&2
}

# Installs rowgrad in $venv, compiling only what has changed.
install_package() {
  local folder=build/wheel${venv##*/python}
  say "building the Python package in $folder"
  CMAKE_ARGS="${CMAKE_ARGS:-} ${EMUGPU_CMAKE_ARGS:-}" "$venv/bin/python" -m pip install --quiet \
    --no-deps --no-build-isolation --config-settings "build-dir=$folder" "$root" >&2
}

has_nvidia_gpu() { nvidia-smi --list-gpus &>/dev/null; }

is_emulated() { [[ -n ${EMUGPU_CMAKE_ARGS:-} ]]; }

# Sets `targets` to this machine's GPUs, and `backend`, if it is empty, to theirs. Fails if none fits.
find_gpu() {
  targets=$(cmake -DTARGETS=native -P "$root/cmake/GpuTargets.cmake" 2>/dev/null) || targets=''
  if [[ $backend != hip && $targets == *sm_* ]]; then
    backend=cuda
  elif [[ $backend != cuda && $targets == *gfx* ]]; then
    backend=hip
  else
    return 1
  fi
}

# configure_offline FOLDER [ARGUMENTS OF cmake]: for this machine's GPU of $backend, with nothing
# that would have to be downloaded.
configure_offline() {
  local emulated
  read -ra emulated <<<"${EMUGPU_CMAKE_ARGS:-}"
  if has_command ninja; then export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}; fi
  # An earlier run's settings or toolkit must not reach this one.
  rm -rf "$1/CMakeCache.txt" "$1/CMakeFiles"
  cmake -S "$root" -B "$1" -DCMAKE_BUILD_TYPE=Release "-DROWGRAD_${backend^^}=ON" \
    -DROWGRAD_GPU_TARGETS=native -DROWGRAD_HIGHWAY=OFF -DROWGRAD_BUILD_EXAMPLES=OFF \
    -DROWGRAD_INSTALL=OFF "${emulated[@]}" "${@:2}"
}

# within SECONDS COMMAND...: it gets at least one. Status 124 says that they ran out.
within() {
  local status=0
  # timeout ends the command's children too, but so takes them out of the reach of Ctrl-C.
  # An interrupted pytest still explains its failures.
  timeout --signal=INT --kill-after=10 $(($1 > 0 ? $1 : 1)) "${@:2}" &
  trap 'kill $! && exit 130' INT TERM
  wait $! || status=$?
  trap - INT TERM
  return $status
}

# Moves $venv to an environment that has FBGEMM's CUDA build, and takes all else from the old one.
# FBGEMM's two builds have one name. Builds for the emulator link another runtime, so they stay apart.
python_for_cuda() {
  local base=$venv site='import sysconfig; print(sysconfig.get_path("purelib"))'
  if is_emulated; then venv=$base-emulated; else venv=$base-cuda; fi
  [[ -x $venv/bin/python ]] || python3 -m venv --without-pip "$venv"
  "$base/bin/python" -c "$site" >"$("$venv/bin/python" -c "$site")/base.pth"
  "$venv/bin/python" -m pip install --quiet --no-deps --group "$root/pyproject.toml:cuda-peers" >&2
}

# torch has two copies of cpuinfo. FBGEMM reads the one that is never filled in, sees no AVX2, and
# runs plain loops in place of its JIT kernels. This makes both use the same copy.
enable_fbgemm_jit() {
  local torch
  torch=$("$venv/bin/python" -c 'import importlib.util as u; print(u.find_spec("torch").origin)')
  export LD_PRELOAD=${torch%/*}/lib/libc10.so${LD_PRELOAD:+:$LD_PRELOAD}
}

# configure PRESET [ARGUMENTS OF cmake]
configure() { (cd "$root" && cmake --preset "$@" --log-level=WARNING >/dev/null); }

# configure_with_gpu PRESET [ARGUMENTS OF cmake]: under the emulator, it links the shared runtime.
configure_with_gpu() {
  local runtime
  read -ra runtime <<<"${EMUGPU_CMAKE_ARGS:-}"
  configure "$@" "${runtime[@]}"
}

# build PRESET [ARGUMENTS OF cmake --build]
build() {
  say "building in build/$1"
  configure "$1"
  (cd "$root" && cmake --build --preset "$@" >&2)
}
