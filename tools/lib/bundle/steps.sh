# Runs commands within time limits, and keeps what they print for the report.
# shellcheck shell=dash
# shellcheck disable=SC2154 # the scripts that source this set $private

# Sets $now, in seconds, by a clock that nobody can set.
tick() {
  read -r now _ </proc/uptime
  now=${now%.*}
}

is_running() { kill -0 "$1" 2>/dev/null; }
has_ended() { ! is_running "$1"; }

# await SECONDS CONDITION...: fails if the condition does not come true in that time. A long wait
# looks seldom, so that it disturbs no measurement.
await() {
  tick
  local deadline=$((now + $1)) looks=0
  shift
  until "$@"; do
    tick
    [ "$now" -lt "$deadline" ] || return 1
    if [ $((looks += 1)) -le 3 ]; then sleep 0.2; else sleep 1; fi
  done
}

# start FILE COMMAND...: sets $started. In a group of its own, the command can be ended with its
# children, and Ctrl-C does not reach it. Descriptor 8 must close when this script ends.
start() {
  local file="$1"
  shift
  setsid "$@" </dev/null >"$file" 2>&1 8>&- &
  started=$!
}

# stop PID: never waits for good, since a process that is stuck in a driver does not die.
stop() {
  kill -TERM "-$1" 2>/dev/null || return 0
  await 10 has_ended "$1" || kill -KILL "-$1" 2>/dev/null
}

# finish SECONDS PID FILE: gives the command's status, and says in its file how it ended if it could not.
finish() {
  if ! await "$1" has_ended "$2"; then
    stop "$2"
    echo "it had not ended after $1 s" >>"$3"
    return 1
  fi
  wait "$2" && return
  local status=$?
  [ $status -le 128 ] || echo "it died of SIG$(kill -l $status)" >>"$3"
  return $status
}

# bounded SECONDS COMMAND...: leaves what it printed in the file $output.
bounded() {
  local limit="$1" status=0
  shift
  start "$output" "$@"
  foreground=$started
  finish "$limit" "$foreground" "$output" || status=$?
  foreground=
  return $status
}

# result passed|failed|skipped TEXT
result() { printf '%s %s\n' "$1" "$2" | tee -a "$private/results"; }

# keep TITLE FILE: the indentation sets the file's lines apart from results.
keep() {
  printf '\n== %s\n' "$1"
  sed 's/^/  /' "$2"
} >>"$private/details"

# record COMMAND...: keeps what it prints, and does not judge it.
record() {
  bounded 60 "$@"
  keep "$*" "$output"
}

# Prints the doctor's failures, or else the last line.
cause_in() {
  awk '/^[^ ]|^ *fix:/ { wanted = /^FAIL/ }
    wanted { sub(/^FAIL/, found == "" ? "" : ";"); found = found $0 }
    NF { last = $0 }
    END { $0 = found == "" ? last : found; $1 = $1; gsub(/ ;/, ";"); print substr($0, 1, 400) }' "$1"
}

# Past the run's own limit a step fails, so that an unfinished run never passes.
has_time_for() {
  tick
  [ "$now" -lt "$run_deadline" ] && return
  result failed "$1: the run had no time left for it"
  return 1
}

# step TITLE SECONDS COMMAND...
step() {
  local title="$1" limit="$2" status=0
  shift 2
  has_time_for "$title" || return
  [ $((now + limit)) -le "$run_deadline" ] || limit=$((run_deadline - now))
  bounded "$limit" "$@" || status=$?
  keep "$title: $*" "$output"
  if [ $status -eq 0 ]; then
    result passed "$title"
  else
    result failed "$title: $(cause_in "$output")"
  fi
  return $status
}

# adopt_results LABEL FILE: counts the results in another's report or output as this run's own.
adopt_results() {
  sed -nE "s/^(passed|failed|skipped) /&$1: /p" "$2" | tee -a "$private/results"
}

has_failed() { grep -q '^failed ' "$private/results"; }

verdict() {
  awk '{ count[$1]++ } END {
    printf "%s: %d passed, %d failed, %d skipped\n", count["failed"] ? "FAILED" : "PASSED",
      count["passed"], count["failed"], count["skipped"] }' "$private/results"
}

# No program prints the key. The filter is for whatever else might, such as ssh.
print_report() {
  local kind
  {
    verdict
    cat "$private/summary"
    for kind in failed skipped passed; do
      grep -q "^$kind " "$private/results" && echo && grep "^$kind " "$private/results"
    done
    cat "$private/details"
  } | grep -avFf "$RAILYARD_KEY_FILE"
}

# save_report: writes it in the current folder, or failing that in the temporary one, and sets $report.
save_report() {
  local folder name
  name=railyard-report-$(uname -n)-$(date -u +%Y%m%d-%H%M%S)-$$.txt
  for folder in "$PWD" "${TMPDIR:-/tmp}"; do
    report=$folder/$name
    print_report >"$report" && return
  done
}

output=$private/output foreground=
tick
run_began=$now
run_deadline=$((run_began + 2700)) # What is under way by then still ends within the hour.
touch "$private/results" "$private/details" "$private/summary"
