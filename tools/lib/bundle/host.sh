# What both hosts do: make a private folder and a key, describe themselves, and see the doctor.
# shellcheck shell=dash source-path=SCRIPTDIR
# shellcheck disable=SC2154 # the scripts that source this set $top and $scripts

for tool in awk date grep mktemp od sed setsid sleep tee timeout tr; do
  command -v $tool >/dev/null || { echo "run: $tool is missing; install it, or BusyBox" >&2 && exit 1; }
done
private=$(mktemp -d) || exit
PATH=$top/bin:$PATH:/usr/sbin:/sbin

# The run has a key of its own, so it neither reads nor changes the user's. Other settings apply.
unset RAILYARD_KEY RAILYARD_NO_AUTH RAILYARD_CONFIG RAILYARD_EXPORT RAILYARD_LISTEN RAILYARD_NAME \
  RAILYARD_METRICS
export RAILYARD_KEY_FILE="$private/key"
(umask 077 && od -An -N16 -tx1 /dev/urandom | tr -d ' ' >"$RAILYARD_KEY_FILE")

. "$scripts/steps.sh"

# describe SUBJECT: leaves it in $output. It is bounded, since a read of sysfs can hang in a driver.
describe() { bounded 60 sh "$scripts/describe" "$1" "$run_began"; }

# examine_host: comes before any traffic, and sets $gpus.
examine_host() {
  describe system
  keep system "$output"
  describe devices
  keep devices "$output"
  if command -v ip >/dev/null; then
    record ip address
    record ip route
  fi
  if command -v nvidia-smi >/dev/null; then
    record nvidia-smi --query-gpu=name,pci.bus_id,driver_version,memory.total --format=csv
    record nvidia-smi topo -m
  fi
  record railyard topo
  step doctor 300 railyard doctor

  count_gpus --net shm
  if [ "$gpus" -eq 0 ] && [ -e /dev/nvidiactl ]; then
    result failed "GPUs: this host has NVIDIA's driver, but $(cause_in "$output")"
  fi
}

# count_gpus ARGUMENT...: sets $gpus to how many the peer of a railyard-perf with those arguments has.
count_gpus() {
  gpus=0
  while [ $gpus -lt 64 ] &&
    bounded 120 railyard-perf lat "$@" --peer-mem cuda:$gpus --size 0 --iters 1; do
    gpus=$((gpus + 1))
  done
  keep "looking for cuda:$gpus: railyard-perf lat $*" "$output"
  # This advice is given only for a GPU that is not there.
  grep -q -e '--peer-mem chooses' "$output" || result failed "counting GPUs: $(cause_in "$output")"
}
