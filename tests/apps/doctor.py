"""What the tests of `railyard doctor` have in common, on the host and in the guest."""

import json
import os
import uuid
from collections.abc import Sequence
from typing import Any

from harness import ProgramTest, Word

# Root with no capabilities is refused what any user is, and can still reach the programs.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


class DoctorTest(ProgramTest):
    def examine(
        self, *words: Word, status: int = 0, eal: str = "", wrapper: Sequence[Word] = ()
    ) -> Any:
        """Unless the case names a node, by a name that no node of this machine has."""
        name = [] if "--name" in words else ["--name", f"none-{uuid.uuid4().hex[:12]}"]
        command = [*(f"{eal} --".split() if eal else []), "doctor", *words, *name, "--json"]
        process = self.start("railyard", *command, wrapper=wrapper)
        self.report = json.loads(self.finish(process, status)[0])
        for finding in self.report["findings"]:
            complains = finding["verdict"] in ("warning", "failure")
            self.assertEqual(bool(finding["fix"]), complains, finding)
        self.assertEqual(self.report["failures"] > 0, status == 1)
        return self.report

    def finds(self, check: str, verdict: str, pattern: str = ".") -> Any:
        """In the last report. `pattern` is sought in `SUBJECTS: SUMMARY; FIX`."""
        found = [
            finding
            for finding in self.report["findings"]
            if (finding["check"], finding["verdict"]) == (check, verdict)
        ]
        self.assertTrue(found, self.report["findings"])
        lines = (f"{', '.join(one['subjects'])}: {one['summary']}; {one['fix']}" for one in found)
        self.assertRegex("\n".join(lines), pattern)
        return found[0]

    def states(self) -> dict[tuple[str, str], str]:
        pairs = self.report["peer"]["pairs"]
        for pair in pairs:
            self.assertEqual(pair.get("round_trip_ns", 0) > 0, pair["state"] == "ok", pair)
        return {(pair["local_nid"], pair["peer_nid"]): pair["state"] for pair in pairs}
