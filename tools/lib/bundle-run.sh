#!/bin/sh
# run [tests] [bench]: runs Railyard's GPU tests on this host's libcuda, and then the benchmarks.
# Only the benchmarks need more than a shell: Python 3.8 or later. All traffic stays on this host.
set -u
case $0 in */*) bin=${0%/*}/bin ;; *) bin=./bin ;; esac
passed=0 failed=0 skipped=0

pass() { echo "passed $1" && passed=$((passed + 1)); }
fail() { echo "failed $1" && failed=$((failed + 1)); }
skip() { echo "skipped $1" && skipped=$((skipped + 1)); }

# check PROGRAM ARGUMENT...: shows its output only if it fails.
check() {
  title=$* program=$1
  shift
  if output=$("$bin/$program" "$@" --no-auth 2>&1); then
    pass "$title"
  else
    printf '%s\n' "$output"
    fail "$title"
  fi
}

check_programs() {
  for net in shm 'tcp0(lo)'; do
    check kv_transfer "$1" --net "$net"
    for op in send call put get; do
      check railyard-perf bw --op $op --size 1,8193,5M --mem "$1" --net "$net" \
        --iters 4 --depth 2 --bidirectional --verify
    done
  done
}

# Counts GoogleTest's cases one by one, since it exits with 0 when they are all skipped.
check_cases() {
  output=$("$bin/gpu_test" --gtest_color=no 2>&1)
  status=$? failed_before=$failed
  [ $status -eq 0 ] || printf '%s\n' "$output"
  while IFS= read -r line; do
    case $line in
      '[       OK ] '*' ms)') pass "gpu_test ${line#*] }" ;;
      '[  SKIPPED ] '*' ms)') skip "gpu_test ${line#*] }" ;;
      '[  FAILED  ] '*' ms)') fail "gpu_test ${line#*] }" ;;
    esac
  done <<END
$output
END
  [ $status -eq 0 ] || [ $failed -gt "$failed_before" ] || fail "gpu_test: exit status $status"
}

run_tests() {
  check kv_transfer
  if reason=$("$bin/railyard-perf" lat --mem cuda:0 --peer-mem heap --size 0 --iters 1 --no-auth 2>&1); then
    check_programs cuda:0
    check_cases
  elif [ -e /dev/nvidiactl ]; then
    fail "every GPU test: this host has NVIDIA's driver, but $reason"
  else
    skip "every GPU test: $reason"
  fi
}

run_bench() {
  if ! python3 -c 'import ctypes, sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null; then
    skip "the benchmarks: this host has no Python 3.8 or later"
    return
  fi
  output=$(python3 "$bin/gpu-bench" --programs "$bin")
  status=$?
  printf '%s\n' "$output"
  case $status:$output in
    0:*'| skipped |'*) skip "the GPU's benchmarks: see the table" ;;
    0:*) ;;
    *) fail "the benchmarks" ;;
  esac
}

[ $# -gt 0 ] || set -- tests bench
for stage; do
  case $stage in
    tests) run_tests ;;
    bench) run_bench ;;
    *) echo "run: there is no stage '$stage'; choose from: tests bench" >&2 && exit 2 ;;
  esac
done
echo "$passed passed, $failed failed, $skipped skipped"
[ $failed -eq 0 ]
