#!/usr/bin/env python3
"""Counts the cases in the logs of Meson's test runs, and says whether the check has passed."""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Verdict = Literal["passed", "failed", "skipped", "inapplicable"]

EXPECTED_SKIPS = Path(__file__).resolve().parents[2] / "tests/expected-skips"
INAPPLICABLE = "does not apply"

GTEST_CASE = re.compile(
    r"^\[ RUN +\] (?P<name>\S+)\n(?P<output>.*?)\[ +(?P<result>OK|SKIPPED|FAILED) +\] (?P=name)[ ,]",
    re.MULTILINE | re.DOTALL,
)
TAP_CASE = re.compile(r"^(?P<not>not )?ok \d+ (?P<name>\S+)(?: # SKIP ?(?P<reason>.*))?$", re.MULTILINE)


@dataclass(frozen=True)
class Case:
    verdict: Verdict
    program: str
    name: str = ""
    reason: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, (f"{self.verdict} {self.program}", self.name, self.reason)))

    @property
    def source_name(self) -> str:
        """The name without what GoogleTest adds for each parameter."""
        return next((part for part in self.name.split("/") if "." in part), self.name)


def expected_skips(stage: str) -> Iterator[str]:
    stages = [stage]
    for line in EXPECTED_SKIPS.read_text().splitlines():
        if heading := re.fullmatch(r"\[(.*)\]", line):
            stages = heading[1].split()
        elif line and line[0] != "#" and stage in stages:
            yield line


def skip(program: str, name: str, reason: str) -> Case:
    if reason.startswith(INAPPLICABLE):
        return Case("inapplicable", program, name, reason)
    if any(re.fullmatch(pattern, reason) for pattern in expected_skips(program.split("/")[0])):
        return Case("skipped", program, name, reason)
    remedy = "mend that, or list it in tests/expected-skips"
    return Case("failed", program, name, f"an unexpected skip ({reason}); {remedy}")


def printed_cases(program: str, output: str) -> Iterator[Case]:
    """They are read from the output, since that is all that comes out of a guest."""
    for case in GTEST_CASE.finditer(output):
        if case["result"] == "SKIPPED":
            reason = case["output"].rpartition(": Skipped\n")[2]
            yield skip(program, case["name"], reason.strip())
        else:
            yield Case("passed" if case["result"] == "OK" else "failed", program, case["name"])
    for case in TAP_CASE.finditer(output):
        if case["not"] or case["reason"] is None:
            yield Case("failed" if case["not"] else "passed", program, case["name"])
        else:
            yield skip(program, case["name"], case["reason"])


def cases_of(program: str, run: Any) -> list[Case]:
    """A program is a case itself if it names none, or if it fails without naming one."""
    output = run.get("stdout", "")
    cases = list(printed_cases(program, output))
    if run["result"] not in ("OK", "SKIP"):
        if all(case.verdict != "failed" for case in cases):
            cases.append(Case("failed", program, reason=f"{run['result']}, status {run['returncode']}"))
    elif not cases and run["result"] == "SKIP":
        reason = re.search(r"^skipped: (.*)", output, re.MULTILINE)
        cases.append(skip(program, "", reason[1] if reason else "no reason was given"))
    elif "[  PASSED  ] 0 tests" in output and not cases:
        cases.append(Case("failed", program, reason="its filter selects no case"))
    elif not cases:
        cases.append(Case("passed", program))
    return cases


def never_applied(cases: list[Case]) -> Iterator[Case]:
    ran = {case.source_name for case in cases if case.verdict != "inapplicable"}
    for name in sorted({case.source_name for case in cases} - ran):
        yield Case("failed", "everywhere", name, "it applies on no rig; run it on one where it does")


def evidence(run: Any) -> list[str]:
    """What the failed cases printed, or else the last words, and how a sanitizer's report begins."""
    output, errors = run.get("stdout", ""), run.get("stderr", "")
    started = output.split("[ RUN      ]")[1:]
    unfinished = [part for part in started if not re.search(r"\[ +(OK|SKIPPED) +\]", part)]
    lines = "".join(unfinished).splitlines()[:12] or output.splitlines()[-3:]
    report = re.search(r"^.*(Sanitizer|runtime error)", errors, re.MULTILINE)
    lines += errors[report.start() :].splitlines()[:20] if report else errors.splitlines()[-8:]
    return [f"  {line[:200]}" for line in lines if line]


def runs_in(logs: Iterable[Path]) -> Iterator[tuple[str, Any]]:
    for log in logs:
        for line in log.read_text().splitlines():
            run = json.loads(line)
            yield f"{log.stem}/{run['name'].split(' / ')[-1]}", run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("logs", nargs="*", type=Path, help="each a testlog.json, renamed after its stage")
    add("--failed", action="append", default=[], metavar="STAGE", help="a stage that ended badly")
    add("--every-rig", action="store_true", help="fail a case that applied on none")
    arguments = parser.parse_args()

    cases: list[Case] = []
    for program, run in runs_in(arguments.logs):
        cases += cases_of(program, run)
        for reason in re.findall(r"^retried: (.*)", run.get("stderr", ""), re.MULTILINE):
            print(f"retried {program}: {reason}")
        if run["result"] not in ("OK", "SKIP"):
            print(f"{program}:", *evidence(run), sep="\n")
    explained = {case.program.split("/")[0] for case in cases if case.verdict == "failed"}
    for stage in sorted(set(arguments.failed) - explained):
        cases.append(Case("failed", stage, reason="the stage itself; see its output above"))
    if arguments.every_rig and not arguments.failed:
        cases += list(never_applied(cases))

    for verdict in ("skipped", "failed"):
        for case in cases:
            if case.verdict == verdict:
                print(case)
    counts = Counter(case.verdict for case in cases)
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
