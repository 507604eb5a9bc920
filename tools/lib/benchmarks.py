"""What tools/compare and tools/scale share: their programs, two cores and a private network."""

import argparse
import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIBC = ctypes.CDLL(None, use_errno=True)
PATIENCE_S = 180
PROGRAMS = {
    "railyard": "apps",
    "railyardd": "apps",
    "railyard-perf": "apps",
    "bare": "tests/bench",
    "bare_cipher": "tests/bench",
    "crowd": "tests/bench",
    "in_a_service": "tests/bench",
    "tags": "tests/bench",
}

Word = str | int | float | Path
Process = subprocess.Popen[str]


class BenchError(Exception):
    pass


def output_of(*words: Word, env: dict[str, str] | None = None) -> str:
    command = [str(word) for word in words]
    done = subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=PATIENCE_S, check=False
    )
    if done.returncode != 0:
        raise BenchError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def program(arguments: argparse.Namespace, name: str) -> Path:
    build: Path = arguments.build
    return build.absolute() / PROGRAMS[name] / name


def build_programs(arguments: argparse.Namespace, *names: str) -> None:
    targets = [f"{PROGRAMS[name]}/{name}" for name in names]
    subprocess.run(["ninja", "-C", arguments.build, *targets], check=True, stdout=sys.stderr)


def print_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in [heading, ["---"] * len(heading), *rows]:
        print(f"| {' | '.join(row)} |")
    print()


def enter_private_network() -> None:
    """It has only loopback, so a program that listens on every address can be reached by no one."""
    new_user, new_net, set_flags, flag_up = 0x10000000, 0x40000000, 0x8914, 1
    user, group = os.geteuid(), os.getegid()
    if LIBC.unshare(new_net) != 0:
        if LIBC.unshare(new_user | new_net) != 0:
            reason = os.strerror(ctypes.get_errno())
            raise BenchError(f"cannot make a network namespace: {reason}; run as root")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", flag_up))


@contextmanager
def running(*words: Word) -> Iterator[Process]:
    """It ends with this process, even if that is killed."""
    command = ["setpriv", "--pdeathsig=KILL", *map(str, words)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def run(
    parser: argparse.ArgumentParser,
    prepare: Callable[[argparse.Namespace], Callable[[], None]],
    rounds: int = 5,
    seconds: float = 0.25,
) -> None:
    """Adds the common options and calls `prepare`, which may build and fetch. What that returns
    is then called on two cores, in a private network."""
    add = parser.add_argument
    add("--rounds", type=int, default=rounds, help=f"runs for each figure (default: {rounds})")
    add("--seconds", type=float, default=seconds, help=f"of each run (default: {seconds})")
    add("--cpus", type=int, nargs=2, metavar="CPU", help="default: the first two allowed")
    add("--build", type=Path, default=ROOT / "build", help="the build folder (default: build)")
    arguments = parser.parse_args()
    arguments.cpus = sorted(arguments.cpus or sorted(os.sched_getaffinity(0))[:2])
    if arguments.rounds < 1 or not 0 < arguments.seconds <= 10:
        parser.error("--rounds must be at least 1, and --seconds above 0 and at most 10")
    if len(set(arguments.cpus) & os.sched_getaffinity(0)) != 2:
        parser.error("two different CPUs must be allowed; see --cpus and taskset")
    if not (arguments.build / "build.ninja").exists():
        parser.error(f"{arguments.build} is no build folder; run tools/build, or give --build")
    try:
        measure = prepare(arguments)
        os.sched_setaffinity(0, arguments.cpus)
        enter_private_network()
        measure()
    except (BenchError, OSError, subprocess.SubprocessError) as error:
        sys.exit(f"{parser.prog}: {error}")
