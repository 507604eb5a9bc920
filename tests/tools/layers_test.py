"""Includes in src/ point down the table of layers in docs/architecture.md."""

import fnmatch
import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def rows_of_layers() -> list[list[str]]:
    page = (ROOT / "docs/architecture.md").read_text()
    table = page.partition("## Layers")[2].partition("\n## ")[0]
    return [re.findall(r"`(.+?)`", cell) for cell in re.findall(r"^\| (`.+?) \|", table, re.MULTILINE)]


class Layers(unittest.TestCase):
    def row_of(self, folder: str) -> int:
        for index, patterns in enumerate(rows_of_layers()):
            if any(fnmatch.fnmatch(folder, pattern) for pattern in patterns):
                return index
        self.fail(f"the table has no row for src/{folder}")

    def test_no_file_includes_a_higher_layer(self) -> None:
        rows = {each.name: self.row_of(each.name) for each in ROOT.glob("src/*/") if each.is_dir()}
        sources = list(ROOT.glob("src/*/**/*.[ch]pp"))
        self.assertGreater(len(sources), 100)
        for source in sources:
            own = rows[source.relative_to(ROOT).parts[1]]
            for folder in re.findall(r'^#include "(\w+)/', source.read_text(), re.MULTILINE):
                self.assertGreaterEqual(rows[folder], own, f"{source} includes {folder}/")
