"""Railyard as a Meson subproject, from a git URL."""

import os
import shutil

from consumer import CHECKOUT, HELLO, ConsumerTest, run

# With no default_options, so with neither C++20 nor a unity build for the subproject to inherit.
PROJECT = """
project('greeter', 'cpp')
executable(
  'hello',
  'hello.cpp',
  dependencies: dependency('railyard', version: '>=0.1'),
  override_options: ['cpp_std=c++20'],
  install: true,
)
"""
WRAP = """
[wrap-git]
url = {url}
revision = head
depth = 1

[provide]
dependency_names = railyard
"""


class Subproject(ConsumerTest):
    def publish(self) -> str:
        """Returns the URL of a repository with the working tree, whether committed or not."""
        repository = self.scratch / "railyard.git"
        run("git", "init", "--bare", repository)
        git = ("git", f"--git-dir={repository}", f"--work-tree={CHECKOUT}")
        run(*git, "add", "--all", cwd=CHECKOUT)
        author = ("-c", "user.name=Test", "-c", "user.email=test@localhost")
        run(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "--message=Test")
        return repository.as_uri()

    def test_hello(self) -> None:
        project = self.scratch / "greeter"
        (project / "subprojects").mkdir(parents=True)
        (project / "subprojects/railyard.wrap").write_text(WRAP.format(url=self.publish()))
        (project / "meson.build").write_text(PROJECT)
        shutil.copy(HELLO, project)

        # Unoptimised, which compiles soonest. Assertions would name this folder, and defeat ccache.
        options = ("--force-fallback-for=railyard", "--buildtype=plain", "-Db_ndebug=true")
        run("meson", "setup", "build", "--fatal-meson-warnings", *options, cwd=project)
        run("meson", "compile", "-C", "build", cwd=project, CCACHE_BASEDIR=project)
        self.assert_greets(project / "build/hello")

        self.assertEqual(os.listdir(project / "build/subprojects/railyard"), ["src"])
        run("meson", "install", "-C", "build", "--destdir", self.scratch / "root", cwd=project)
        files = (path for path in (self.scratch / "root").rglob("*") if path.is_file())
        self.assertEqual({file.name.partition(".")[0] for file in files}, {"hello", "librailyard"})
