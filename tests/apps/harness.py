"""Runs the programs for their tests, and reports a test module's cases as TAP.

PROGRAMS=build/apps tests/apps/harness.py cp_test[.CLASS[.CASE]]... [--without=NAME]...
"""

import argparse
import json
import os
import re
import select
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent.parent / "rigs"))

PROGRAMS = Path(os.environ["PROGRAMS"]).absolute()
SANITIZED = os.environ.get("SANITIZERS", "none") != "none"
PATIENCE_S = 120
# For a program that itself takes most of a minute on an idle machine.
LONG_RUN_S = 900
MIB = 1 << 20

Word = str | int | Path


@dataclass
class Daemon:
    process: "subprocess.Popen[str]"
    name: str
    address: str


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class ProgramTest(unittest.TestCase):
    """Each case has a directory and a cluster key of its own, and its processes end with it."""

    longest_run_s = PATIENCE_S

    def setUp(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="railyard-"))
        self.addCleanup(shutil.rmtree, self.scratch)
        self.programs = PROGRAMS
        self.env = dict(os.environ, XDG_CONFIG_HOME=str(self.scratch / "config"))
        for setting in [name for name in self.env if re.match("RAILYARD_(?!TEST_)", name)]:
            del self.env[setting]

    def start(
        self, program: str, *words: Word, wrapper: Sequence[Word] = (), with_input: bool = False
    ) -> "subprocess.Popen[str]":
        command = [str(word) for word in (*wrapper, self.programs / program, *words)]
        process = subprocess.Popen(
            command,
            env=self.env,
            cwd=self.scratch,
            stdin=subprocess.PIPE if with_input else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def finish(self, process: "subprocess.Popen[str]", status: int = 0) -> tuple[str, str]:
        output, errors = process.communicate(timeout=self.longest_run_s)
        self.assertEqual(process.returncode, status, f"{process.args!r}\n{output}{errors}")
        self.assertNotRegex(errors, "Sanitizer|runtime error")  # they too exit with 1
        return output, errors

    def succeeds(self, program: str, *words: Word, wrapper: Sequence[Word] = ()) -> str:
        return self.finish(self.start(program, *words, wrapper=wrapper))[0]

    def fails(self, status: int, pattern: str, program: str, *words: Word) -> str:
        output, errors = self.finish(self.start(program, *words), status)
        self.assertRegex(errors, pattern)
        return output

    def json_of(self, program: str, *words: Word, wrapper: Sequence[Word] = ()) -> Any:
        return json.loads(self.succeeds(program, *words, "--json", wrapper=wrapper))

    def next_line(self, process: "subprocess.Popen[str]") -> str:
        assert process.stdout
        self.assertTrue(select.select([process.stdout], [], [], PATIENCE_S)[0], "no line came")
        line: str = process.stdout.readline()
        if not line:
            self.fail(f"railyardd ended: {process.communicate()[1]}")
        return line

    def ready_address(self, process: "subprocess.Popen[str]") -> str:
        line = self.next_line(process)
        self.assertRegex(line, r"^ready \S+:\d+\n$")
        return line.split()[1]

    def daemon(self, *words: Word, wrapper: Sequence[Word] = ()) -> Daemon:
        """Unless the case ends it, it must survive the case and then stop cleanly."""
        name = f"test-{uuid.uuid4().hex[:12]}"
        own = ["--name", name, *([] if "--listen" in words else ["--listen", "127.0.0.1:0"])]
        process = self.start("railyardd", *words, *own, wrapper=wrapper)
        address = self.ready_address(process)
        self.addCleanup(self.stop, process)
        return Daemon(process, name, address)

    def stop(self, process: "subprocess.Popen[str]") -> None:
        if process.returncode is None:
            process.terminate()
            self.finish(process)

    def status(self, daemon: Daemon) -> Any:
        return self.json_of("railyard", "status", "--name", daemon.name)

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            self.assertLess(time.monotonic(), deadline, f"waited in vain until {what}")
            time.sleep(0.01)

    def namespace(self, flag: str, setup: str) -> list[Word]:
        """A wrapper that runs `setup`, and then the program, in a new namespace."""
        wrapper = ["unshare", "--map-root-user", flag, "sh", "-ec", f'{setup}; exec "$@"', "sh"]
        trial = subprocess.run([*wrapper[:3], "true"], capture_output=True, text=True, check=False)
        if trial.returncode != 0:
            self.skipTest(trial.stderr.strip())
        return list(wrapper)


def cases_in(suite: unittest.TestSuite | unittest.TestCase) -> Iterator[unittest.TestCase]:
    if isinstance(suite, unittest.TestCase):
        yield suite
    else:
        for member in suite:
            yield from cases_in(member)


def cases_named(names: list[str]) -> list[unittest.TestCase]:
    return list(cases_in(unittest.defaultTestLoader.loadTestsFromNames(names)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--without", action="append", default=[], metavar="NAME")
    arguments = parser.parse_args()
    left_out = cases_named(arguments.without)
    cases = [case for case in cases_named(arguments.names) if case not in left_out]
    print(f"1..{len(cases)}")
    failed = not cases
    for number, case in enumerate(cases, 1):
        result = unittest.TestResult()
        case.run(result)
        failed |= not result.wasSuccessful()
        verdict = "ok" if result.wasSuccessful() else "not ok"
        skip = f" # SKIP {result.skipped[0][1]}" if result.skipped else ""
        print(f"{verdict} {number} {case.id()}{skip}", flush=True)
        for part, trace in result.errors + result.failures:
            print(part, trace, sep="\n", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
