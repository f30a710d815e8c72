#!/usr/bin/env bash
# What `emugpu --selftest` runs, with the emulator in place. Usage: selftest.sh FOLDER_OF_PROGRAMS
set -euo pipefail
cd "$1"
status=0

EMUGPU_MARKED=1 EMUGPU_PROFILE=${EMUGPU_PROFILE:-/dev/null} ./selftest || status=1

# outcome HOLD CASE VARIANT
outcome() {
  EMUGPU_HOLD=$1 timeout 60 ./waits "${@:2}" && echo right || echo "wrong($?)"
}

# A missing wait must go unseen without --hold and show with it. The cured program is always right.
cases=$(./waits)
while read -r name; do
  seen="$(outcome '' "$name" planted) $(outcome 1 "$name" planted)"
  seen+=" $(outcome '' "$name" cured) $(outcome 1 "$name" cured)"
  if [[ $seen == 'right wrong(1) right right' ]]; then
    echo "ok     --hold shows $name"
  else
    echo "FAILED --hold shows $name: planted and cured, each without and with it, gave $seen"
    status=1
  fi
done <<<"$cases"
exit "$status"
