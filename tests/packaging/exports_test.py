"""What the shared library exports, and what it links."""

import os
import re
import unittest

from consumer import CHECKOUT, run
from public_symbols import declared_symbols, demangle

VERSION_NODE = "RAILYARD_0"


class Exports(unittest.TestCase):
    maxDiff = None

    def setUp(self) -> None:
        options = ("--dynamic", "--defined-only", "--format=just-symbols")
        listed = run("nm", *options, os.environ["LIBRARY"]).split()
        exported = [symbol.partition("@@") for symbol in listed if symbol != VERSION_NODE]
        self.assertEqual({version for _, _, version in exported}, {VERSION_NODE})
        self.names = demangle(name for name, _, _ in exported)

    def test_they_are_what_the_headers_declare_and_no_more(self) -> None:
        self.assertSetEqual(self.names, declared_symbols(CHECKOUT / "include"))

    def test_it_links_no_library_that_only_some_devices_need(self) -> None:
        needed = re.findall(r"NEEDED.*\[(\w+)", run("readelf", "--dynamic", os.environ["LIBRARY"]))
        self.assertIn("libibverbs", needed)
        self.assertFalse({"libefa", "libibumad", "libmlx5"} & set(needed))

    def test_none_names_an_internal_type(self) -> None:
        internal = re.compile(r"railyard::(\w+Core|Block|Config::State|Error::Detail)\b")
        self.assertEqual([name for name in self.names if internal.search(name)], [])
