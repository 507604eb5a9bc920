# The Debian packages that the scripts need, and how to get them. Source this file.
# shellcheck shell=bash disable=SC2034

libraries=(
  libdpdk-dev libibverbs-dev librdmacm-dev libibumad-dev ibverbs-providers libhwloc-dev libtbb-dev
  libssl-dev libfmt-dev libyaml-cpp-dev libexpat1-dev libxxhash-dev prometheus-cpp-dev libfabric-dev
)
# One package of each serves every architecture.
header_libraries=(libcli11-dev nlohmann-json3-dev)
build_packages=(build-essential meson ninja-build pkg-config ccache "${libraries[@]}" "${header_libraries[@]}")
test_libraries=(libgtest-dev libgmock-dev librapidcheck-dev)
system_tools=(iproute2 nftables procps rsync strace acl)
rdma_tools=(
  opensm ibsim-utils libumad2sim0 infiniband-diags
  ibverbs-utils rdmacm-utils ucx-utils libucx-dev perftest libfabric-bin python3-pyverbs openmpi-bin
)
check_packages=(
  "${test_libraries[@]}" "${system_tools[@]}" "${rdma_tools[@]}"
  clang-19 clang-format-19 clang-tidy-22 clang-tools-22 shellcheck mypy python3-venv python3-dev mold git jq
  hpcc
)
fuzz_packages=(clang-19 libclang-rt-19-dev llvm-19)
debian_packages=(debhelper)
installed_check_packages=(cmake man-db systemd)
guest_packages=(qemu-system-x86 busybox-static cpio kmod iproute2 xz-utils zstd)

# Prints the address from which a Debian host takes its own release.
find_mirror() (
  # shellcheck source=/dev/null
  source /etc/os-release
  [[ $ID == debian ]] || return 0
  # shellcheck disable=SC2016 # apt expands it
  apt-get indextargets --no-release-info --format '$(REPO_URI)' \
    "Release: ${VERSION_CODENAME:-}" 'Component: main' | sed -n 1p
)

# unpack_program PACKAGE PROGRAM FOLDER: puts one of a package's programs in FOLDER, unless it is on
# the PATH. Nothing is installed, so none of the package's services starts.
unpack_program() (
  if command -v "$2" >/dev/null || ! command -v apt-get >/dev/null; then
    return
  fi
  echo "Unpacking $2 from the package $1 into $3"
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  cd "$work" || return
  mkdir -p lists/partial "$3"
  # The machine's package lists may be missing or stale. Fresh ones of our own need no root.
  own_lists=(-qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work")
  apt-get -qq download "$1" 2>/dev/null ||
    { apt-get "${own_lists[@]}" update && apt-get "${own_lists[@]}" download "$1"; } || return
  dpkg-deb --fsys-tarfile ./*.deb | tar -x "./usr/bin/$2" && mv "usr/bin/$2" "$3"
) >&2

# install_missing PACKAGE...: writes only to standard error.
install_missing() {
  if ! command -v apt-get >/dev/null; then
    echo "This system has no apt-get. Assuming that it has the equivalents of: $*"
    return
  fi
  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "Packages are missing, and there is no sudo. As root, run: apt-get install ${missing[*]}"
      return 1
    fi
    as_root=(sudo)
  fi
  echo "Installing missing packages: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -qq --no-install-recommends "${missing[@]}"
} >&2
