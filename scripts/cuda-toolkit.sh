#!/usr/bin/env bash
# Prints the folder of a CUDA toolkit. Takes its nvcc, or a build folder that was configured with it.
# nvcc itself is asked, because the file that is run may be a link or a wrapper in another folder.
set -euo pipefail

nvcc=$1
[[ ! -d $1 ]] || nvcc=$(sed -n 's/^CMAKE_CUDA_COMPILER:[A-Z]*=//p' "$1/CMakeCache.txt")
here=$("$nvcc" --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^#\$ _HERE_=//p' | tail -n 1) || true
[[ -n $here ]] || { echo "run: found no CUDA toolkit through '$1'" >&2 && exit 1; }
# Through a link, nvcc names the link's folder.
dirname "$(dirname "$(readlink -f "$here/nvcc")")"
