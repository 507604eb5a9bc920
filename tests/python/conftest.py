"""The fixtures of the installed module's tests, which `tools/check python` runs."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import pytest
import railyard
from support import PATIENCE_S


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--torch", action="store_true", help="also run the tests that need PyTorch")
    parser.addoption("--tap", action="store_true", help="list the cases for tools/lib/tally.py")


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    return True if collection_path.name == "torch_test.py" and not config.option.torch else None


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    if not config.option.tap:
        return
    stats = terminalreporter.stats
    reports = [
        each for key in ("passed", "skipped", "failed", "error") for each in stats.get(key, [])
    ]
    for number, report in enumerate(reports, 1):
        name = re.sub(r"\s", "_", report.nodeid.rpartition("python/")[2].replace(".py::", "."))
        skip = f" # SKIP {report.longrepr[2].removeprefix('Skipped: ')}" if report.skipped else ""
        terminalreporter.write_line(f"{'not ' if report.failed else ''}ok {number} {name}{skip}")


@pytest.fixture(autouse=True)
def own_settings(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    """Each case has a cluster key of its own, and a starved node is not taken for a dead one."""
    for name in [name for name in os.environ if name.startswith("RAILYARD_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("RAILYARD_PEER_TIMEOUT", f"{PATIENCE_S}s")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def net() -> str:
    """`support.on_each_net` overrides this."""
    return "shm"


@pytest.fixture
def server(net: str) -> Iterator[railyard.Node]:
    with railyard.Node(net=net) as node:
        yield node


@pytest.fixture
def client(net: str) -> Iterator[railyard.Node]:
    with railyard.Node(net=net) as node:
        yield node


@pytest.fixture
def session(server: railyard.Node, client: railyard.Node) -> railyard.Session:
    return client.connect(server.address, timeout=PATIENCE_S)
