"""The examples, and that the manual keeps to them and to the headers."""

import os
import re
import unittest
from pathlib import Path

from harness import PROGRAMS, ProgramTest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
RIG_PAGES = list(ROOT.glob("tests/**/README.md"))


class Examples(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.programs = PROGRAMS.parent / "examples"

    def test_the_key_value_service_fills_a_shard_on_each_lcore(self) -> None:
        cpus = ",".join(map(str, os.sched_getaffinity(0)))
        eal = f"--no-huge --no-pci -m 256 --no-shconf --lcores (0-2)@({cpus}) -- --net tcp0(lo)"
        for line, shards in [("", 2), (eal, 3)]:
            words = line.split()
            sizes = [int(size) for size in re.findall(r"\d+", self.succeeds("kv_service", *words))]
            self.assertEqual((len(sizes), sum(sizes)), (shards, 400))
            self.assertNotIn(0, sizes)

    def test_the_event_loop_gets_each_reply(self) -> None:
        for net in ("shm", "tcp0(lo)"):
            self.assertEqual(self.succeeds("event_loop", "--net", net), "tick 1\ntick 2\ntick 3\n")


def squeezed(code: str) -> str:
    return " ".join(code.split())


class Manual(unittest.TestCase):
    def test_its_code_comes_from_the_examples(self) -> None:
        examples = [squeezed(path.read_text()) for path in (ROOT / "examples").glob("*.c*")]
        blocks = [
            (page.name, block)
            for page in PAGES
            for block in re.findall(r"```c(?:pp)?\n(.*?)```", page.read_text(), re.DOTALL)
        ]
        self.assertTrue(blocks)
        for name, block in blocks:
            found = any(squeezed(block) in example for example in examples)
            self.assertTrue(found, f"{name} has code that no example has:\n{block}")

    def test_the_reference_names_every_function_and_error(self) -> None:
        reference = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
        for header in (ROOT / "include" / "railyard").glob("*.hpp"):
            code = re.sub(r"//.*", "", header.read_text())
            code = re.sub(r" private:.*?\n};", "", code, flags=re.DOTALL)
            declared = r"^ {0,2}(?!return|virtual)[\w\[][\w\[\]:<>,&* ]* ([a-z_]+)\("
            names = set(re.findall(declared, code, re.MULTILINE)) - {"operator", "bool"}
            for errors in re.findall(r"enum class Errc.*?{(.*?)}", code, re.DOTALL):
                names |= set(re.findall(r"[a-z_]+", errors))
            self.assertEqual(names - reference, set(), header.name)

    def test_c_has_every_error_under_its_number(self) -> None:
        def listed(header: str, pattern: str) -> list[str]:
            code = re.sub(r"//.*", "", (ROOT / "include/railyard" / header).read_text())
            return re.findall(r"[A-Za-z_]+", re.findall(pattern, code, re.DOTALL)[0])

        errors = listed("error.hpp", r"enum class Errc.*?{(.*?)}")
        expected = [f"RY_{name.upper()}" for name in errors]
        self.assertEqual(listed("railyard.h", r"RY_OK,(.*?)}"), expected)

    def test_its_links_lead_somewhere(self) -> None:
        for page in PAGES + RIG_PAGES:
            # In code, a lambda looks like a link.
            prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
            for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
                target = page.parent / file if file else page
                self.assertTrue(target.exists(), f"{page.name}: {file}")
                if anchor:
                    headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                    slugs = [re.sub(r"[^\w -]", "", each.lower()) for each in headings]
                    self.assertIn(anchor, [slug.replace(" ", "-") for slug in slugs], page.name)
