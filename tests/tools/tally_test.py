"""The verdict of tools/check: that nothing which went wrong can pass unseen."""

import json

from harness import ProgramTest


def gtest(name: str, result: str = "OK", reason: str = "") -> str:
    skip = f"a_test.cpp:7: Skipped\n{reason}\n" if reason else ""
    return f"[ RUN      ] {name}\n{skip}[ {result:>8} ] {name} (3 ms)\n"


class Tally(ProgramTest):
    def tally(
        self,
        status: int,
        stdout: str,
        *more: str,
        result: str = "OK",
        stderr: str = "",
        stage: str = "asan",
    ) -> str:
        run = {"name": "one", "result": result, "returncode": 9, "stdout": stdout, "stderr": stderr}
        (self.scratch / f"{stage}.json").write_text(json.dumps(run))
        return self.finish(self.start("tally.py", f"{stage}.json", *more), status)[0]

    def test_cases_are_counted_in_either_form(self) -> None:
        output = gtest("A.Works") + "ok 1 a.b\nok 2 a.c # SKIP there is no GPU\n"
        self.assertEqual(
            self.tally(0, output),
            "skipped asan/one: a.c: there is no GPU\n2 passed, 0 failed, 1 skipped\n",
        )
        report = self.tally(1, gtest("A.Breaks", "FAILED") + "not ok 1 a.b\n", result="FAIL")
        self.assertIn("\n0 passed, 2 failed, 0 skipped\n", report)

    def test_an_unexpected_skip_fails(self) -> None:
        for output, result in (
            (gtest("A.Hides", "SKIPPED", "it broke"), "OK"),
            ("ok 1 a.b # SKIP it broke\n", "SKIP"),
            ("skipped: it broke\n", "SKIP"),
        ):
            self.assertIn("unexpected skip (it broke)", self.tally(1, output, result=result))

    def test_a_skip_can_be_expected_in_some_stages_alone(self) -> None:
        output = "ok 1 a.b # SKIP a Debian 13 tree has no guest\n"
        self.assertIn("0 failed, 1 skipped", self.tally(0, output, stage="arm64"))
        self.assertIn("unexpected skip", self.tally(1, output))

    def test_a_case_that_does_not_apply_is_not_counted_but_must_run_somewhere(self) -> None:
        elsewhere = gtest("Shm/A.Tails/0", "SKIPPED", "does not apply without features.tails")
        both = elsewhere + gtest("Tcp/A.Tails/0")
        self.assertEqual(self.tally(0, both, "--every-rig"), "1 passed, 0 failed, 0 skipped\n")
        self.assertIn("A.Tails: it applies on no rig", self.tally(1, elsewhere, "--every-rig"))

    def test_a_crash_after_the_last_case_fails_with_its_report(self) -> None:
        leak = "==1==ERROR: LeakSanitizer: detected memory leaks\n"
        report = self.tally(1, gtest("A.Works"), result="FAIL", stderr=f"noise\n{leak}")
        self.assertIn(leak, report)
        self.assertIn("failed asan/one: FAIL, status 9", report)

    def test_a_filter_that_selects_nothing_fails(self) -> None:
        self.assertIn("selects no case", self.tally(1, "[  PASSED  ] 0 tests.\n"))

    def test_a_stage_can_fail_outside_its_tests(self) -> None:
        self.assertIn("failed lint: the stage itself", self.tally(1, "", "--failed", "lint"))

    def test_a_second_boot_of_a_guest_is_reported(self) -> None:
        report = self.tally(0, gtest("A.Works"), stderr="retried: the guest crashed\n")
        self.assertIn("retried asan/one: the guest crashed", report)
