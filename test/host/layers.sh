#!/bin/bash
# Dependencies point down. src/core needs nothing from any other folder of src, and the host's back
# ends need only src/core. Usage: layers.sh NM SOURCE_ROOT OBJECT...
set -euo pipefail
export LC_ALL=C
nm=$1 root=$2
shift 2
status=0

# The public headers that hold only types. The others dispatch, and so lie above the back ends.
types='context|error|limits|optimizer|step|tables|types|detail/(backend|layout|memory|names)'
allowed="#include \"(core/|rowgrad/($types)\.hpp)"
if grep -rnE '#include ("|<rowgrad/)' "$root/src/core" | grep -Ev "$allowed"; then
  echo "src/core includes these from a higher layer"
  status=1
fi

# Inline functions are weak symbols in every object that uses them, so they do not count.
defined() { "$nm" -gP "$@" | awk '$2 ~ /^[TDBRS]$/ { print $1 }' | sort -u; }
needed() { "$nm" -gP "$@" | awk '$2 == "U" { print $1 }' | sort -u; }

for layer in core reference checked cpu; do
  own=() others=()
  for object in "$@"; do
    case ${object##*.dir} in
      */$layer/*) own+=("$object") ;;
      */core/*) ;;
      *) others+=("$object") ;;
    esac
  done
  if ((${#own[@]} == 0)); then
    [[ $layer == cpu ]] && continue # a build without Highway has none
    echo "no object of src/$layer was given"
    exit 1
  fi
  upward=$(comm -12 <(needed "${own[@]}") <(defined "${others[@]}"))
  if [[ -n $upward ]]; then
    echo "src/$layer needs these from a folder other than src/core:" "$upward"
    status=1
  fi
done
exit $status
