"""What the public headers leave for the library to define, as Clang reads them."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from consumer import run

Node = dict[str, Any]

FUNCTIONS = {
    "FunctionDecl",
    "CXXMethodDecl",
    "CXXConstructorDecl",
    "CXXDestructorDecl",
    "CXXConversionDecl",
}
# Templates are not among these, since a user's compiler makes their instances.
SCOPES = {"NamespaceDecl", "CXXRecordDecl", "FriendDecl"}
NEEDS_NO_SYMBOL = {"isImplicit", "explicitlyDefaulted", "explicitlyDeleted", "pure"}
OF_A_POLYMORPHIC_CLASS = ("vtable for", "typeinfo for", "typeinfo name for")


def demangle(symbols: Iterable[str]) -> set[str]:
    """This also folds the variants of a constructor or destructor into one name."""
    return set(run("c++filt", *symbols).splitlines())


def functions_in(node: Node, scope: str) -> Iterator[tuple[Node, str]]:
    if node.get("kind") in FUNCTIONS:
        yield node, scope
    elif node.get("kind") in SCOPES:
        for member in node.get("inner", []):
            yield from functions_in(member, f"{scope}::{node.get('name')}".removeprefix("::"))


def syntax_trees(include: Path) -> Iterator[Node]:
    headers = [f"--include={header}" for header in sorted(include.glob("railyard/*.hpp"))]
    dump = ("-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=railyard")
    language = ("-std=c++20", "-fsyntax-only", "-w", "-x", "c++", "/dev/null")
    text = run("clang++-19", f"-I{include}", *headers, *dump, *language)
    while text := text.lstrip():
        tree, end = json.JSONDecoder().raw_decode(text)
        text = text[end:]
        yield tree


def c_functions(include: Path) -> set[str]:
    code = re.sub(r"//.*", "", (include / "railyard/railyard.h").read_text())
    return set(re.findall(r"\b(ry_\w+)\(", code))


def declared_symbols(include: Path) -> set[str]:
    declared, defined, polymorphic = set(), set(), set()
    for tree in syntax_trees(include):
        for function, scope in functions_in(tree, ""):
            if NEEDS_NO_SYMBOL & function.keys() or "mangledName" not in function:
                continue
            if any(part.get("visibility") == "hidden" for part in function.get("inner", [])):
                continue
            if any(part.get("kind") == "CompoundStmt" for part in function.get("inner", [])):
                defined.add(function["mangledName"])
            else:
                declared.add(function["mangledName"])
                if function.get("virtual"):
                    polymorphic.add(scope)
    tables = {f"{table} {name}" for table in OF_A_POLYMORPHIC_CLASS for name in polymorphic}
    return demangle(declared - defined) | tables | c_functions(include)
