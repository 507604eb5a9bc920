"""Verified traffic that runs until a test has done its worst, for the tests of several rails."""

import json
import signal
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness import ProgramTest, Word

FAULTS = ("lost", "duplicated", "reordered", "corrupt")
USABLE = ("active", "standby")


@dataclass(frozen=True)
class Load:
    test: str
    op: str
    size: int
    depth: int
    pages: int = 1

    @property
    def words(self) -> list[Word]:
        pages: list[Word] = ["--pages", self.pages] if self.test == "pages" else []
        return [self.test, "--op", self.op, "--size", self.size, "--depth", self.depth, *pages]

    @property
    def window(self) -> int:
        """More bytes than can be under way at once, so more than a replay can account for."""
        by_credits = (self.test, self.op) == ("rate", "send")
        return 2 * (2048 if by_credits else self.depth) * self.size * self.pages


def rail_of(status: Any, nid: str) -> Any:
    return next((rail for rail in status["rails"] if rail["nid"] == nid), None)


def path_from(status: Any, nid: str) -> Any:
    paths = (path for peer in status["peers"] for path in peer["paths"])
    return next((path for path in paths if path["local_nid"] == nid), None)


def bytes_on(status: Any, *nids: str) -> int:
    """On these rails, or on all."""
    rails = [rail for rail in status["rails"] if not nids or rail["nid"] in nids]
    return sum(rail["tx_bytes"] + rail["rx_bytes"] for rail in rails)


def total(status: Any, counter: str) -> int:
    return sum(worker[counter] for worker in status["workers"])


class Traffic:
    """One railyard-perf. NIDs are those of its own rails."""

    def __init__(
        self, test: ProgramTest, load: Load, peer: str, *more: Word, wrapper: Sequence[Word] = ()
    ) -> None:
        self.test, self.load, self.wrapper = test, load, wrapper
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        words = [*load.words, peer, *more, "--name", self.name, "--seconds", "1h"]
        self.process = test.start("railyard-perf", *words, "--verify", "--json", wrapper=wrapper)

    def assert_running(self) -> None:
        if self.process.poll() is not None:
            self.test.fail(f"{self.load} ended: {self.process.communicate()}")

    def tool(self, *words: Word) -> Any:
        """Runs `railyard` on this node, once it has started."""
        answers = []

        def answered() -> bool:
            self.assert_running()
            tool = self.test.start(
                "railyard", *words, "--name", self.name, "--json", wrapper=self.wrapper
            )
            output, errors = tool.communicate()
            if "no node of this user" in errors:
                return False
            self.test.assertEqual(tool.returncode, 0, errors)
            answers.append(json.loads(output))
            return True

        self.test.wait_until(answered, f"{self.load} starts")
        return answers[0]

    def status(self) -> Any:
        return self.tool("status")

    def carried(self, *nids: str) -> int:
        return bytes_on(self.status(), *nids)

    def path(self, nid: str) -> Any:
        return path_from(self.status(), nid)

    def wait_for_bytes(self, *nids: str) -> None:
        goal = self.carried(*nids) + self.load.window
        self.wait_until(lambda status: bytes_on(status, *nids) > goal, f"{nids} carry traffic")

    def wait_for_path(self, nid: str, states: Sequence[str]) -> None:
        self.wait_until(
            lambda status: (path_from(status, nid) or {}).get("state") in states,
            f"the path from {nid} is {' or '.join(states)}",
        )

    def wait_until(self, condition: Callable[[Any], object], what: str) -> None:
        """`condition` is given the node's status."""
        self.wait_beside(lambda: condition(self.status()), what)

    def wait_beside(self, condition: Callable[[], object], what: str) -> None:
        """For a condition that needs no status. A failure shows one."""

        def holds() -> object:
            self.assert_running()
            return condition()

        try:
            self.test.wait_until(holds, f"{self.load}: {what}")
        except AssertionError as failure:
            if self.process.poll() is None:
                failure.add_note(json.dumps(self.status()))
            raise

    def finish(self) -> Any:
        """Its row, in which nothing has gone wrong."""
        self.process.send_signal(signal.SIGINT)
        row = json.loads(self.test.finish(self.process)[0])
        self.test.assertEqual([row[fault] for fault in FAULTS], [0] * len(FAULTS), row)
        self.test.assertGreater(row["messages"], 0)
        return row
