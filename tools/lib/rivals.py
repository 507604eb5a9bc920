"""Finds the installations of UCX and libfabric that tools/compare runs."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import ROOT, output_of

PACKAGES = ("ucx=1.22", "libfabric=2.6")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "railyard"
SYSTEM = Path("/usr")


@dataclass(frozen=True)
class Installation:
    version: str
    prefix: Path


def current_releases() -> Path | None:
    """Where `PACKAGES` lie. The first call installs them from conda-forge."""
    prefix = CACHE / "-".join(package.replace("=", "-") for package in PACKAGES)
    if (prefix / "bin/ucx_perftest").exists():
        return prefix
    wanted = " and ".join(PACKAGES)
    if not shutil.which("micromamba"):
        print(
            f"Going on with the system's UCX and libfabric. For {wanted} from conda-forge, put "
            "micromamba on the PATH; its manual, in the Mamba project, says how to install it.\n"
        )
        return None
    print(f"Installing {wanted} from conda-forge into {prefix}", file=sys.stderr)
    command = ["micromamba", "create", "-q", "-y", "-p", str(prefix), "-c", "conda-forge"]
    if subprocess.run([*command, *PACKAGES], stdout=sys.stderr, check=False).returncode != 0:
        print(f"Going on with the system's UCX and libfabric: {wanted} did not install.\n")
        return None
    return prefix


def version_in(text: str) -> str:
    found = re.search(r"\d+\.\d+", text)
    return found[0] if found else "of an unknown version"


def find_ucx(prefixes: list[Path]) -> list[Installation]:
    return [
        Installation(version_in(output_of(prefix / "bin/ucx_info", "-v")), prefix)
        for prefix in prefixes
        if (prefix / "bin/ucx_perftest").exists()
    ]


def compile_ucx_program(ucx: Installation, folder: Path) -> Path:
    """Compiles tests/bench/ucx.cpp against this installation, unless that has been done."""
    sources = [ROOT / "tests/bench/ucx.cpp", ROOT / "tests/bench/process_pair.hpp"]
    program = folder / f"ucx-{ucx.version}"
    if program.exists() and all(program.stat().st_mtime > s.stat().st_mtime for s in sources):
        return program
    print(f"Compiling {program}", file=sys.stderr)
    flags = ["-std=c++20", "-O3", f"-I{ROOT}/tests", "-lucp", "-lucs"]
    if ucx.prefix != SYSTEM:
        lib = ucx.prefix / "lib"
        flags += [f"-I{ucx.prefix}/include", f"-L{lib}", f"-Wl,-rpath,{lib}"]
    output_of(os.environ.get("CXX", "c++"), sources[0], *flags, "-o", program)
    return program


def libfabric_environment(prefix: Path) -> dict[str, str]:
    """conda-forge has no fi_pingpong, so the system's runs on the library under `prefix`."""
    return {} if prefix == SYSTEM else {"LD_LIBRARY_PATH": str(prefix / "lib")}


def find_libfabric(prefixes: list[Path]) -> Installation | None:
    """The first of those prefixes that has the library."""
    if not shutil.which("fi_pingpong"):
        return None
    prefix = next((each for each in prefixes if (each / "lib/libfabric.so.1").exists()), SYSTEM)
    text = output_of("fi_info", "--version", env={**os.environ, **libfabric_environment(prefix)})
    return Installation(version_in(text.partition("libfabric:")[2]), prefix)
