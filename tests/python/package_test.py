"""What pip installs, and that the manual and the example keep to it."""

import ast
import importlib.metadata
import inspect
import os
import re
import subprocess
from pathlib import Path

import pytest
import railyard
from railyard import _core
from support import ROOT, run

PACKAGE = Path(railyard.__file__).parent
LISTINGS = {
    f"{page.name}-{number}": listing
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    for number, listing in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    )
}


def public(names: object) -> set[str]:
    return {name for name in vars(names) if not name.startswith("_")}


def test_it_stands_alone() -> None:
    assert ROOT not in PACKAGE.parents
    assert railyard.__version__ == importlib.metadata.version("railyard")
    installed = {path.name for path in PACKAGE.iterdir()}
    assert {path.name for path in (ROOT / "python/railyard").glob("*.*")} <= installed
    assert _core.__file__
    needed = subprocess.check_output(["readelf", "--dynamic", _core.__file__], text=True)
    assert "librte_eal" in needed and "librailyard" not in needed


def test_the_stub_names_what_the_extension_has() -> None:
    def names_in(body: list[ast.stmt]) -> set[str]:
        names = {each.name for each in body if isinstance(each, ast.FunctionDef | ast.ClassDef)}
        variables = [each for each in body if isinstance(each, ast.AnnAssign) and not each.value]
        return names - {"__init__"} | {ast.unparse(each.target) for each in variables}

    stub = ast.parse((PACKAGE / "_core.pyi").read_text()).body
    assert names_in(stub) == public(_core)
    for each in stub:
        if isinstance(each, ast.ClassDef):
            assert names_in(each.body) == public(getattr(_core, each.name)), each.name


def test_every_class_and_method_has_a_docstring() -> None:
    classes = [each for each in vars(railyard).values() if inspect.isclass(each)]
    members = [getattr(each, name) for each in classes for name in public(each)]
    assert len(members) > 50
    assert [each for each in classes + members if not each.__doc__] == []
    assert inspect.signature(railyard.Session.call).return_annotation is bytes


def test_a_missing_system_package_is_named(tmp_path: Path) -> None:
    (tmp_path / "empty").mkdir()
    env = dict(os.environ, PKG_CONFIG_LIBDIR=str(tmp_path / "empty"), PKG_CONFIG_PATH="")
    env["CMAKE"] = "false"  # Meson would ask it next.
    command = ["meson", "setup", "-Dpython=true", str(tmp_path / "build"), str(ROOT)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert re.search(r"apt-get install .*libdpdk-dev .*libyaml-cpp-dev", done.stdout)


@pytest.mark.parametrize("name", LISTINGS)
def test_a_listing_of_the_manual_prints_what_it_says(name: str) -> None:
    promised = re.findall(r"print\(.*\)  # (.*)", LISTINGS[name])
    done = run("-W", "error", "-c", LISTINGS[name])  # With -X dev, asyncio reports a busy machine.
    assert promised
    assert (done.stdout.splitlines(), done.stderr) == (promised, "")


def test_the_readme_has_a_listing() -> None:
    assert "README.md-0" in LISTINGS


@pytest.mark.parametrize(("net", "driver"), [("shm", "shm"), ("tcp0(lo)", "tcp")])
def test_the_example(monkeypatch: pytest.MonkeyPatch, net: str, driver: str) -> None:
    monkeypatch.setenv("RAILYARD_NET", net)
    assert re.fullmatch(
        r"decode: aborted prompt 1, and gave its blocks to prompt 2\n"
        r"prefill: dropped prompt 1 at layer 20 \(bad_key\)\n"
        r"decode: prompt 3 failed \(peer_(lost|restarted)\), so waiting for the prefill server\n"
        rf"20000 of 20000 pages arrived intact in host memory \(over {driver}\)\n",
        run(ROOT / "examples/kv_transfer.py").stdout,
    )
