"""The simulator: that the sessions pass it, that it repeats itself, and that it can fail."""

import re

from harness import LONG_RUN_S, SANITIZED, ProgramTest
from mutate import MUTATIONS

SEEDS = 2000 if SANITIZED else 5000
# What the first broken promise must be about.
SYMPTOMS = {
    "fencing": "promise 3",
    "duplicate-removal": "promise|honest peers disagreed",
    "replay": "liveness|promise",
    "tombstones": "promise",
    "recall": "promise",
    "selection": "selection",
    "settling": "promise 3",
    "awaiting-readers": "promise 4: .* source after it was handed back",
    "eviction-between-batches": "the driver contract: a copy uses memory that has been unmapped",
    "tokens": "promise",
    "closing-the-window": "promise 2",
    "checking-mappings": "promise",
    "withholding": "promise 2: .* succeeded",
    "permits": "liveness: a tagged message never reached",
    "tagged-in-turn": "promise 2: .* overtook",
    "waking-for-a-receive": "liveness: a receive or an offer waits for a peer",
    "atomic-order": "promise 7",
    "atomic-outcome": "promise 7",
    "forgetting-a-key": "promise",
    "awaiting-recalled-copies": "promise",
}


def fingerprints(output: str) -> dict[str, str]:
    return dict(re.findall(r"seed (\d+) has fingerprint (\w+)", output))


class Simulator(ProgramTest):
    longest_run_s = LONG_RUN_S

    def test_the_promises_hold_and_every_mechanism_is_reached(self) -> None:
        output = self.succeeds("sim", "--seeds", f"1..{SEEDS}", "--coverage")
        self.assertIn(f"{SEEDS} seeds, 0 failed", output)

    def test_too_few_seeds_fail_the_coverage(self) -> None:
        output, _ = self.finish(self.start("sim", "--seed", 1, "--coverage"), 1)
        self.assertIn("a count is zero", output)

    def test_a_seed_runs_the_same_alone_traced_or_after_others(self) -> None:
        together = fingerprints(self.succeeds("sim", "--seeds", "1..300", "--fingerprints"))
        self.assertEqual(len(set(together.values())), 300)
        later = fingerprints(self.succeeds("sim", "--seeds", "151..300", "--fingerprints"))
        self.assertEqual(later, {seed: together[seed] for seed in map(str, range(151, 301))})
        for seed in ("298", "299", "300"):
            alone = fingerprints(self.succeeds("sim", "--seed", seed, "--trace", "--fingerprints"))
            self.assertEqual(alone, {seed: together[seed]})

    def test_a_bad_range_is_refused(self) -> None:
        for words in ("", "--seeds 9..1", "--seed x", "--seed 1 --what"):
            self.fails(2, "usage", "sim", *words.split())


class Mutant(ProgramTest):
    longest_run_s = LONG_RUN_S

    def test_it_passes_with_nothing_taken_out(self) -> None:
        self.succeeds("mutant", "--seeds", "1..100")

    def test_each_missing_mechanism_is_found(self) -> None:
        for mechanism in sorted({mutation[0] for mutation in MUTATIONS}):
            with self.subTest(mechanism):
                self.env["SIM_WITHOUT"] = mechanism
                output, _ = self.finish(self.start("mutant", "--seeds", "1..20000"), 1)
                self.assertRegex(output, rf"seed \d+ FAILED: ({SYMPTOMS[mechanism]})")
