# Meets the host that serves, by ssh or by its user's hand, and collects its part of the report.
# shellcheck shell=dash
# shellcheck disable=SC2154 # join sets $top and $private

ssh_pid='' ssh_output=$private/ssh

# take_key TEXT
take_key() {
  case $1 in *[!0-9a-f]*) return 1 ;; esac
  [ ${#1} -eq 32 ] && printf '%s\n' "$1" >"$RAILYARD_KEY_FILE"
}

# meet_in_terminal ADDRESS[:PORT]: sets $peer. The key is read, since others can see a command line.
meet_in_terminal() {
  local key=''
  case $1 in
    *\] | [!\[]*:*:*) peer=[$(echo "$1" | tr -d '[]')]:7987 ;;
    *:*) peer=$1 ;;
    *) peer=$1:7987 ;;
  esac
  printf "The key that 'run serve' has printed: " >&2
  read -r key
  take_key "$key"
}

is_invited() { grep -q '^invitation ' "$ssh_output"; }
is_invited_or_gone() { is_invited || has_ended "$ssh_pid"; }

# meet_by_ssh DESTINATION: sets $peer. One connection carries the bundle there, and the key and the
# report back, so a password is asked once. However this script ends, descriptor 8 closes, and the
# other host then clears up. The bundle goes under its home, since /tmp may forbid running programs.
meet_by_ssh() {
  local archive="$private/bundle.tar" remote
  tar -cf "$archive" -C "$top" bin lib libexec scripts versions
  remote="d=\$(mktemp -d \"\$PWD/railyard-bundle.XXXXXX\") || exit;"
  remote="$remote head -c $(wc -c <"$archive") | tar -xof - -C \"\$d\" &&"
  remote="$remote sh \"\$d/scripts/serve\" ssh; rm -rf \"\$d\""
  echo "Copying the bundle to $1, and examining that host"
  mkfifo "$private/hold"
  exec 8<>"$private/hold"
  : >"$ssh_output"
  cat "$archive" - <"$private/hold" 8>&- |
    ssh -T -o ConnectTimeout=30 -o ServerAliveInterval=30 "$1" "sh -c '$remote'" \
      >>"$ssh_output" 2>&1 8>&- &
  ssh_pid=$!
  if await 900 is_invited_or_gone && is_invited; then
    peer=$(awk '$1 == "invitation" { print $2 }' "$ssh_output")
    take_key "$(awk '$1 == "invitation" { print $3 }' "$ssh_output")" && return
  fi
  local cause="see its failures"
  grep -qx report "$ssh_output" || cause="$(cause_in "$ssh_output"); without ssh, use 'run serve'"
  result failed "starting the peer by ssh: $cause"
  return 1
}

# adopt_report FILE
adopt_report() {
  adopt_results peer "$1"
  sed -n '/^== /,$ { s/^== /== peer: /; p; }' "$1" | { echo && cat; } >>"$private/details"
}

leave_ssh() {
  exec 8>&-
  await 60 has_ended "$ssh_pid" || kill "$ssh_pid"
  sed '1,/^report$/d' "$ssh_output" >"$output"
  if [ -s "$output" ]; then
    adopt_report "$output"
    return
  fi
  grep -v '^invitation ' "$ssh_output" >"$output"
  keep "ssh" "$output"
  ! is_invited || result failed "the peer's report: ssh ended without it"
}

# It comes by the rails, or failing those by TCP alone.
fetch_report() {
  local file="$private/fetched" source="ry://$peer/served/report"
  sleep 6 # The peer rewrites it every 5 s.
  if bounded 60 railyard cp "$source" "$file" || bounded 60 railyard cp "$source" "$file" --net tcp; then
    adopt_report "$file"
  else
    result failed "fetching the peer's report: $(cause_in "$output")"
  fi
}
