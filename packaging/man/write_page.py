#!/usr/bin/env python3
"""Writes a man page: a program's from its --help, or the configuration file's from Markdown."""

import argparse
import itertools
import os
import re
import subprocess
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

PAGES = ("railyard.1", "railyard-perf.1", "railyard.yaml.5", "railyardd.8")
FILES = {
    "/etc/railyard/railyard.yaml": "The settings of railyardd.service.",
    "/etc/railyard/key": "Its cluster key, which the group railyard may read.",
}
EXIT_STATUS = "0 on success, 1 for a failure, or 2 for wrong usage."
ESCAPES = {"\\": r"\e", "-": r"\-", "'": r"\(aq", '"': r"\(dq", "`": r"\(ga", "~": r"\(ti"}
MARKDOWN_BLOCK = re.compile(r"^```.*?^```$|^\S.*?(?=\n\n|\n```|\n*\Z)", re.DOTALL | re.MULTILINE)

Roff = Iterator[str]


def escape(text: str) -> str:
    escaped = "".join(ESCAPES.get(c, c if c.isascii() else rf"\[u{ord(c):04X}]") for c in text)
    return rf"\&{escaped}" if escaped.startswith(".") else escaped


def bold(text: str) -> str:
    return rf"\fB{escape(text)}\fR"


def verbatim(lines: Iterable[str]) -> Roff:
    yield from (".PP", ".RS 2", ".EX", *map(escape, lines), ".EE", ".RE")


@dataclass
class Help:
    """What CLI11 prints: a summary, the usage, lists under headings, and then free text."""

    summary: list[str]
    usage: str
    lists: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    notes: list[list[str]] = field(default_factory=list)


def read_help(*command: str) -> Help:
    text = subprocess.check_output([*command, "--help"], encoding="utf-8")
    parts = re.fullmatch(r"(.*?)^Usage: ([^\n]*)\n(.*)", text, re.DOTALL | re.MULTILINE)
    own_entry = re.search(r"^  -h,--help +", text, re.MULTILINE)
    if not parts or not own_entry:
        raise SystemExit(f"cannot read the --help of {' '.join(command)}; has its layout changed?")
    column = len(own_entry[0])
    found = Help(parts[1].splitlines(), parts[2])
    for block in re.split(r"\n\n+", parts[3].strip("\n")):
        heading, *lines = block.splitlines()
        if heading in ("Positionals:", "Subcommands:") or re.match(r".*:\n  -", block):
            found.lists[heading.removesuffix(":")] = list(entries(lines, column))
        else:
            found.notes.append([heading, *lines])
    return found


def entries(lines: list[str], column: int) -> Iterator[tuple[str, str]]:
    """A term that reaches the column has its meaning on the next line."""
    for entry in re.split(r"\n(?=  \S)", "\n".join(lines)):
        first, *rest = entry.splitlines()
        end = column if first[column - 1 : column] == " " else len(first)
        yield first[:end].strip(), " ".join(" ".join([first[end:], *rest]).split())


def definitions(terms: Iterable[tuple[str, str]]) -> Roff:
    for term, meaning in terms:
        names, _, value = term.partition(" ")
        placeholder = rf" \fI{escape(value)}\fR" if value else ""
        yield from (".TP", bold(names.replace(",", ", ")) + placeholder, escape(meaning))


def notes(found: Help) -> Roff:
    for block in found.notes:
        for indented, lines in itertools.groupby(block, lambda line: line.startswith("  ")):
            if indented:
                yield from verbatim(line[2:] for line in lines)
            else:
                yield ".PP"
                for line in lines:  # one that ends no sentence was only wrapped
                    yield from (escape(line), ".br" if line.endswith(".") else "")


def subcommands(parent: Help, *command: str) -> Roff:
    for name, _ in parent.lists.get("Subcommands", []):
        found = read_help(*command, name)
        yield from (f".SS {escape(found.usage)}", *map(escape, found.summary))
        for terms in found.lists.values():
            yield from definitions(term for term in terms if term[0] != "-h,--help")
        yield from notes(found)
        yield from subcommands(found, *command, name)


def program_page(program: Path) -> Roff:
    found = read_help(str(program))
    purpose = found.summary[0].removesuffix(".")
    yield from (".SH NAME", escape(f"{program.name} - {purpose[0].lower()}{purpose[1:]}"))
    yield from (".SH SYNOPSIS", bold(program.name), escape(found.usage.partition(" ")[2]))
    yield from (".SH DESCRIPTION", *map(escape, found.summary), *notes(found))
    if "Subcommands" in found.lists:
        yield from (".SH COMMANDS", *definitions(found.lists["Subcommands"]))
        yield from subcommands(found, str(program))
    for heading, terms in found.lists.items():
        if heading != "Subcommands":
            yield f".SH {'ARGUMENTS' if heading == 'Positionals' else heading.upper()}"
            yield from definitions(terms)
    yield from (".SH EXIT STATUS", EXIT_STATUS)


def inline(markdown: str) -> str:
    """Code is bold, and a link to another page of the manual names its file."""
    text = re.sub(r"\[([^]]+)]\(#[^)]*\)", r"\1", markdown.strip())
    text = re.sub(
        r"\[([^]]+)]\(([^)#]+)[^)]*\)",
        lambda link: link[1] if link[1] == link[2] else f"{link[1]} ({link[2]})",
        text,
    )
    parts = re.split(r"`([^`]+)`|\*\*([^*]+)\*\*", text)
    return "".join((bold if i % 3 else escape)(part) for i, part in enumerate(parts) if part)


def table(lines: list[str]) -> Roff:
    """As a list, which fits any terminal: the first cell, the last, and those between by name."""
    header, _, *rows = (
        [cell.strip().replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
        for line in lines
    )
    for term, *between, meaning in rows:
        yield from (".TP", inline(term), inline(meaning))
        for name, cell in zip(header[1:-1], between):
            if cell:
                yield from (".br", inline(f"{name}: {cell}"))


def configuration_page(manual: Path) -> Roff:
    yield from (".SH NAME", r"railyard.yaml \- the settings of a Railyard node")
    text = re.sub(r"<!--.*?-->", "", manual.read_text(encoding="utf-8"), flags=re.DOTALL)
    for block in MARKDOWN_BLOCK.findall(text):
        lines = block.splitlines()
        if block.startswith("```"):
            yield from verbatim(lines[1:-1])
        elif heading := re.match(r"(#+) (.*)", block):
            level, title = len(heading[1]), heading[2].replace("`", "")
            section = "DESCRIPTION" if level == 1 else title.upper()
            yield f".SS {escape(title)}" if level > 2 else f".SH {escape(section)}"
        elif block.startswith("|"):
            yield from table(lines)
        elif re.match(r"(-|\d+\.) ", block):
            for mark, item in re.findall(r"^(-|\d+\.) (.*(?:\n .*)*)", block, re.MULTILINE):
                yield r".IP \(bu 3" if mark == "-" else f".IP {mark} 3"
                yield inline(" ".join(item.split()))
        else:
            yield from (".PP", inline(" ".join(lines)))


def page(file_name: str, version: str, body: Roff) -> Roff:
    name, _, section = file_name.rpartition(".")
    now = int(os.environ.get("SOURCE_DATE_EPOCH", time.time()))
    date = time.strftime("%Y-%m-%d", time.gmtime(now))
    yield ".nr HY 0"  # a hyphen added to a flag or a path would mislead
    yield f'.TH {escape(name.upper())} {section} {date} "Railyard {version}" "Railyard Manual"'
    yield from (".ad l", *body)
    yield from (".SH FILES", *definitions(FILES.items()))
    others = (other.rpartition(".") for other in PAGES if other != file_name)
    yield from (".SH SEE ALSO", ", ".join(f"{bold(title)}({part})" for title, _, part in others))
    yield from (".PP", f"The whole manual is installed in {bold('share/doc/railyard')}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    parser.add_argument("source", type=Path, help="a program, or a Markdown file")
    parser.add_argument("page", type=Path, help="the file to write, called NAME.SECTION")
    arguments = parser.parse_args()
    source = arguments.source.absolute()
    body = configuration_page(source) if source.suffix == ".md" else program_page(source)
    lines = page(arguments.page.name, arguments.version, body)
    arguments.page.write_text("".join(f"{line}\n" for line in lines if line), encoding="ascii")


if __name__ == "__main__":
    main()
