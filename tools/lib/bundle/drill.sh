# Fails rails under verified traffic. The faults are those of `railyard fault`, in the client alone, so
# they need no root and touch nobody else's traffic.
# shellcheck shell=dash
# shellcheck disable=SC2154 # join sets $peer, $private and $output

client='' client_name=bundle-$$-drill client_log=$private/client
# More than can be in flight, so that a rail which carries this much has completed operations.
enough_bytes=$((8 << 20))

# Prints each of the client's rails with the bytes that it has carried, the busiest first.
carried() {
  bounded 60 railyard status --name "$client_name" --json
  fields nid tx_bytes rx_bytes device <"$output" | awk '{ printf "%s %.0f\n", $1, $2 + $3 }' | sort -k2,2nr
}

# has_carried on|off NET_OR_NID: whether those rails, or the others, have carried enough since `mark`.
has_carried() {
  carried >"$private/carried"
  awk -v side="$1" -v rails="$2" -v enough=$enough_bytes -v marks="$private/marks" '
    FILENAME == marks { mark[$1] = $2; next }
    { net = $1; sub(/.*@/, "", net) }
    ($1 == rails || net == rails) == (side == "on") { sum += $2 - mark[$1] }
    END { exit sum < enough }' "$private/marks" "$private/carried"
}
has_carried_or_gone() { has_carried "$@" || has_ended "$client"; }

mark() { carried >"$private/marks"; }

# expect_traffic on|off NET_OR_NID COMPLAINT
expect_traffic() {
  complaint=$3
  await 120 has_carried_or_gone "$1" "$2" && is_running "$client" && complaint=
}

# fault ARGUMENT...
fault() {
  bounded 60 railyard fault "$@" --name "$client_name" || complaint=$(cause_in "$output")
}

# put_through_fault ACTION rail|net: sets $victim, and $complaint if something went wrong.
put_through_fault() {
  : >"$private/marks"
  expect_traffic off none "no traffic began" || return
  read -r victim _ <"$private/carried"
  [ "$2" = rail ] || victim=${victim#*@}
  fault "$1" "$victim" && [ -z "$complaint" ] || return
  mark
  expect_traffic off "$victim" "no other rail took the traffic" || return
  mark
  fault clear && [ -z "$complaint" ] || return
  expect_traffic on "$victim" "the traffic did not come back"
}

# drill TITLE OPERATION drop|fail rail|net: the victim is the busiest.
drill() {
  local title="failover, $1" op="$2" action="$3" scope="$4" complaint='' victim='' stall
  has_time_for "$title" || return
  start "$client_log" railyard-perf bw "$peer" --op "$op" --size 1M --depth 4 --seconds 600 \
    --verify --json --name "$client_name"
  client=$started
  put_through_fault "$action" "$scope"
  if [ -n "$complaint" ] && is_running "$client"; then
    record railyard status --name "$client_name"
  fi
  kill -INT "$client" 2>/dev/null
  finish 60 "$client" "$client_log" || complaint="${complaint:+$complaint: }$(cause_in "$client_log")"
  client=
  keep "$title" "$client_log"
  stall=$(fields longest_stall_ms <"$client_log")
  if [ -z "$complaint" ]; then
    result passed "$title ($victim; the longest stall was $stall ms)"
  else
    result failed "$title${victim:+ ($victim)}: $complaint"
  fi
}

# run_drills PAIRS
run_drills() {
  local rails nets
  rails=$(echo "$1" | tr , '\n' | sed 's/=.*//' | sort -u)
  nets=$(echo "$rails" | sed 's/.*@//' | sort -u)
  if [ "$(echo "$rails" | wc -l)" -lt 2 ]; then
    result skipped "failover: this host has only one rail to the peer"
    return
  fi
  case $rails in
    *@shm*) result skipped "failover from silence: a session on shared memory has no other lane" ;;
    *) drill "a rail falls silent under send" send drop rail ;;
  esac
  drill "a link goes down under put" put fail rail
  if [ "$(echo "$nets" | wc -l)" -lt 2 ]; then
    result skipped "failover to another net: the hosts share only one"
  else
    drill "a whole net goes down under get" get fail net
  fi
}
