"""What `meson install` gives."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

from consumer import (
    CHECKOUT,
    HELLO,
    ConsumerTest,
    attempt,
    from_manual,
    install_into,
    run,
)

STRICT = ("-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror")


class Installed(ConsumerTest):
    maxDiff = None

    def setUp(self) -> None:
        super().setUp()
        self.root = self.scratch / "root"
        self.prefix = install_into(self.root)
        self.programs = self.prefix / "bin"

    def man(self, name: str) -> str:
        """As one line, in which any warning of the formatter's has failed the case."""
        command = ("man", "--warnings", "--manpath", self.prefix / "share/man", name)
        text = run(*command, MANWIDTH=80, LC_ALL="C.UTF-8")
        self.assertNotIn("troff:", text)
        return " ".join(text.split())

    def test_the_library_has_its_soname(self) -> None:
        library = next(self.prefix.rglob("librailyard.so"))
        self.assertIn("soname: [librailyard.so.1]", run("readelf", "-d", library, LC_ALL="C"))

    def test_each_header_compiles_alone(self) -> None:
        include = self.prefix / "include"
        headers = sorted(header.name for header in include.glob("railyard/*"))
        self.assertEqual(headers, sorted(os.listdir(CHECKOUT / "include/railyard")))

        def complaints(header: str) -> str:
            """With relative paths, so that ccache knows a header that has not changed."""
            (self.prefix / f"{header}.cpp").write_text(f"#include <railyard/{header}>\n")
            compiler = ("ccache", "c++", "-std=c++20", *STRICT, "-Iinclude")
            return run(*compiler, "-c", f"{header}.cpp", cwd=self.prefix)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self.assertEqual("".join(pool.map(complaints, headers)), "")

    def test_a_strict_c_compiler_builds_hello_by_pkg_config(self) -> None:
        libraries = next(self.prefix.rglob("librailyard.so")).parent
        shutil.copy(HELLO.with_suffix(".c"), self.scratch)
        strict = " ".join((*STRICT, "-Wstrict-prototypes"))
        run(
            *("sh", "-ec", f"{from_manual('The C API', 'sh', 'c.md').strip()} {strict}"),
            cwd=self.scratch,
            PKG_CONFIG_SYSROOT_DIR=self.root,
            PKG_CONFIG_LIBDIR=libraries / "pkgconfig",
        )
        self.env["LD_LIBRARY_PATH"] = str(libraries)
        self.assert_greets(self.scratch / "hello")

    def test_the_operators_files_are_left_alone(self) -> None:
        self.assertEqual(list(self.root.rglob("etc")), [])

    def test_the_configurations_suggestions_are_valid(self) -> None:
        example = (self.prefix / "share/railyard/railyard.yaml").read_text()
        settings = example[example.index("\n\n") :]
        (self.scratch / "all.yaml").write_text(re.sub(r"\n#(?=\w|  )", "\n", settings))
        read = self.json_of("railyard", "config", "check", "--config", "all.yaml")
        self.assertEqual(read["export"], ["models=/srv/models", "inbox=/var/lib/railyard,rw"])
        self.assertLessEqual(set(re.findall(r"\n#?([\w-]+):", settings)), read.keys())

    def test_systemd_finds_no_fault_in_the_unit(self) -> None:
        unit = self.prefix / "lib/systemd/system/railyardd.service"
        text = unit.read_text()
        for line in ("Type=notify", "LimitMEMLOCK=infinity"):
            self.assertIn(line, text.splitlines())
        unit.write_text(text.replace('ExecStart="', f'ExecStart="{self.root}'))
        # An unknown setting is only a warning.
        verdict = attempt("systemd-analyze", "verify", unit, MANPATH=self.prefix / "share/man")
        self.assertEqual(verdict, (0, ""))

    def test_a_programs_page_has_every_word_of_its_help(self) -> None:
        listing = self.succeeds("railyard", "--help").partition("Subcommands:\n")[2]
        commands = re.findall(r"^  (\S+)", listing.partition("\n\n")[0], re.MULTILINE)
        self.assertIn("ping", commands)
        calls: dict[str, list[list[str]]] = {name: [[]] for name in os.listdir(self.programs)}
        calls["railyard"] += [[command] for command in commands]
        for program, arguments in calls.items():
            page = self.man(program).replace(", ", ",")
            for words in arguments:
                text = self.succeeds(program, *words, "--help").replace("Usage: ", "")
                for line in text.splitlines():
                    if not re.fullmatch(r"\w[\w ]*:", line):  # headings are the page's own
                        self.assertIn(" ".join(line.split()).replace(", ", ","), page)

    def test_the_configurations_page_has_every_setting(self) -> None:
        listing = self.succeeds("railyardd", "--help").partition("Node options:\n")[2]
        settings = re.findall(r"^  --([\w-]+)", listing, re.MULTILINE)
        self.assertIn("listen", settings)
        source = (self.prefix / "share/man/man5/railyard.yaml.5").read_text().replace(r"\-", "-")
        self.assertLessEqual(set(settings), set(re.findall(r"\.TP\n\\fB([\w-]+)", source)))
        self.assertNotRegex(self.man("railyard.yaml"), r"`|\]\(|\*\*|\|-|<!--")
