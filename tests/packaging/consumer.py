"""What the tests of packaging share: a user who works outside the checkout."""

import os
import re
import subprocess
from pathlib import Path

from harness import PROGRAMS, ProgramTest, Word

CHECKOUT = Path(__file__).resolve().parents[2]
BUILD = PROGRAMS.parent
HELLO = CHECKOUT / "examples/hello.cpp"

# The check sets these, and a user does not. They would slow the compiler, lead to the build's own
# library, and choose a more forgiving linker.
for variable in ("MALLOC_PERTURB_", "LD_LIBRARY_PATH", "CXX_LD"):
    os.environ.pop(variable, None)


def from_manual(heading: str, language: str, page: str = "installing.md") -> str:
    """The first block of that language under a heading of the page."""
    section = (CHECKOUT / "docs" / page).read_text().split(f"# {heading}\n")[1]
    return section.split(f"```{language}\n")[1].partition("```")[0]


def attempt(*command: Word, cwd: Path | None = None, **variables: Word) -> tuple[int, str]:
    """Returns the exit status, and all that was printed."""
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    return done.returncode, done.stdout


def run(*command: Word, cwd: Path | None = None, **variables: Word) -> str:
    status, output = attempt(*command, cwd=cwd, **variables)
    if status != 0:
        raise AssertionError(f"{' '.join(map(str, command))} gave status {status}:\n{output}")
    return output


def install_into(root: Path) -> Path:
    """Returns where the prefix lies in `root`."""
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", root)
    return next(root.rglob("bin/railyardd")).parent.parent


class ConsumerTest(ProgramTest):
    def assert_greets(self, hello: Path) -> None:
        """With a library that lies in the case's own folder, and not one of this machine's."""
        loaded = re.findall(r"librailyard\S* => (.*) \(0x", self.succeeds("/usr/bin/ldd", hello))
        self.assertTrue(Path(loaded[0]).resolve().is_relative_to(self.scratch.resolve()), loaded)
        self.assertEqual(self.succeeds(str(hello)), "hello, world (over shm)\n")
