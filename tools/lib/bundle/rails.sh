# Finds the rails that join this host to $peer, and pairs them.
# shellcheck shell=dash
# shellcheck disable=SC2154 # join sets $peer and $output

# fields NAME...: for each JSON object on standard input that has them all, prints them on a line.
fields() {
  tr '{' '\n' | awk -v names="$*" 'BEGIN { count = split(names, name, " ") } {
    line = ""
    for (i = 1; i <= count; i++) {
      if (!match($0, "\"" name[i] "\":(\"[^\"]*\"|[0-9]+)")) next
      value = substr($0, RSTART + length(name[i]) + 3, RLENGTH - length(name[i]) - 3)
      gsub(/"/, "", value)
      line = line (i > 1 ? " " : "") value
    }
    print line
  }'
}

# source_for ADDRESS: prints this host's address for reaching it, and whether it is on a link.
source_for() {
  ip -o route get "$1" 2>/dev/null | awk '{
    for (i = 1; i < NF; i++) if ($i == "src") print $(i + 1), /^local | via / ? "elsewhere" : "on-link" }'
}

# choose_nets: reads the peer's NIDs. By default a node has TCP only where discovery runs, so this
# names the nets if the hosts share further subnets.
choose_nets() {
  [ -z "${RAILYARD_NET:-}" ] || return 0
  if ! command -v ip >/dev/null; then
    result skipped "further TCP rails: this host has no 'ip' to find them with"
    return
  fi
  local nids nid nets first further='' route
  nids=$(cat)
  first=$(source_for "$(echo "$nids" | sed -n 's/@tcp$//p')")
  for nid in $(echo "$nids" | grep '@tcp[0-9]'); do
    route=$(source_for "${nid%@*}")
    if [ "${route#* }" = on-link ] && [ "${route% *}" != "${first% *}" ]; then
      further="$further,${nid#*@}(${route% *})"
    fi
  done
  [ -n "$first" ] && [ -n "$further" ] || return 0
  nets=$(echo "$nids" | sed -n '/@tcp/!s/.*@//p' | sort -u | tr '\n' ,)
  export RAILYARD_NET="${nets}tcp0(${first% *})$further"
}

# match_rails: reads the doctor's matrix, and prints as few working pairs as use every rail that works.
# Trying each rail with every other, as the doctor does, would take hours with 32 NICs a host.
match_rails() {
  awk '$3 == "ok" { here[++count] = $1; there[count] = $2 } END {
    for (most_used = 0; most_used <= 1; most_used++)
      for (i = 1; i <= count; i++)
        if ((here[i] in used_here) + (there[i] in used_there) <= most_used) {
          used_here[here[i]] = used_there[there[i]] = 1
          print here[i] "=" there[i]
        }
  }'
}

# idle_rails: reads the same, and names each rail without a working partner. Shared memory and the
# peer's other subnets are not expected to have one.
idle_rails() {
  awk 'function note(rail, state) {
      if (!(rail in best)) order[++count] = rail
      if (best[rail] != "ok" && (best[rail] == "" || state != "other_net")) best[rail] = state
    }
    { note($1 " here", $3); note($2 " at the peer", $3) }
    END {
      for (i = 1; i <= count; i++) {
        rail = order[i]
        if (best[rail] != "ok" && (rail !~ /@(shm|tcp)/ || best[rail] !~ /other_net|no_route/))
          print "rail " rail ": it has no working partner (" best[rail] ")"
      }
    }'
}

# pair_rails: sets $pairs to a list for --pairs, and $pair_count.
pair_rails() {
  local matrix rail
  step "doctor, on every pair of rails" 600 railyard doctor "$peer"
  bounded 600 railyard doctor "$peer" --json
  matrix=$(fields local_nid peer_nid state <"$output")
  pairs=$(echo "$matrix" | match_rails | tr '\n' , | sed 's/,$//')
  pair_count=$(echo "$pairs" | tr , '\n' | grep -c .)
  if [ "$pair_count" -eq 0 ]; then
    result failed "pairing the rails: no pair works"
    return 1
  fi
  echo "$matrix" | idle_rails | while read -r rail; do result skipped "$rail"; done
  case $pairs in *@o2ib* | *@efa*) ;; *) result skipped "RDMA: no pair of RDMA rails works" ;; esac
}
