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

# show FILE...: prints each line after its file's name.
show() { grep -s . "$@" /dev/null; }

describe_system() {
  cat "$top/versions"
  uname -a
  grep -hs PRETTY_NAME /etc/os-release
  show /sys/class/dmi/id/sys_vendor /sys/class/dmi/id/product_name
  grep -E '^(model name|CPU part)' /proc/cpuinfo | sort | uniq -c
  grep -E '^(MemTotal|MemAvailable|HugePages_|Hugepagesize)' /proc/meminfo
  grep -E '^(Uid|CapEff|Seccomp|Cpus_allowed_list):' /proc/self/status
  grep -E 'locked memory|open files' /proc/self/limits
  tr ' ' '\n' </proc/cmdline | grep -E '^([a-z_]*iommu|pci=|hugepages|isolcpus)'
  grep -soE '^(ib_|rdma_|mlx|efa|irdma|bnxt_re|nvidia|nv_peer|gdrdrv)[a-z0-9_]*' /proc/modules | sort
  env | grep -E '^(RAILYARD_|CUDA_VISIBLE_DEVICES=)'
}

describe_devices() {
  local name
  for name in node_desc hca_type board_id fw_ver device/vendor device/device device/numa_node \
    device/current_link_speed device/current_link_width device/driver/module/version; do
    show /sys/class/infiniband/*/$name
  done
  for name in link_layer state phys_state rate lid sm_lid; do
    show /sys/class/infiniband/*/ports/*/$name
  done
  show /sys/class/infiniband/*/ports/*/gids/[0-7] | grep -v '0000:0000:0000:0000$'
  show /proc/driver/nvidia/version
}

# examine_host: comes before any traffic, and sets $gpus.
examine_host() {
  describe_system >"$output" 2>&1
  keep system "$output"
  describe_devices >"$output" 2>&1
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

# Prints what the devices and the kernel have noticed, which comes after the traffic.
describe_aftermath() {
  show /sys/class/infiniband/*/ports/*/*counters/* | grep -v ':0$'
  dmesg 2>/dev/null | awk -F '[][]' -v began="$run_began" '$2 + 0 >= began' |
    grep -iE 'mlx|[^a-z]efa|rdma|rxe|infiniband|nvrm|dmar|amd-vi|smmu|segfault|out of memory' | tail -n 50
}
