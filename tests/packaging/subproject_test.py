"""Railyard as a Meson subproject, from a git URL."""

import os
import shutil

from consumer import CHECKOUT, HELLO, ConsumerTest, from_manual, run

HEADING = "As a Meson subproject"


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
        wrap = from_manual(HEADING, "ini").replace("REPOSITORY", self.publish())
        (project / "subprojects/railyard.wrap").write_text(wrap.replace("COMMIT", "head"))
        # It has no default_options, so there is neither C++20 nor a unity build to inherit.
        (project / "meson.build").write_text(from_manual(HEADING, "meson"))
        shutil.copy(HELLO, project)

        # The one compile that cannot share the test build's objects, since its paths differ. So it
        # is unoptimised. Assertions would name this folder, and defeat ccache in the next run too.
        options = ("--force-fallback-for=railyard", "--buildtype=plain", "-Db_ndebug=true")
        run("meson", "setup", "build", "--fatal-meson-warnings", *options, cwd=project)
        run("meson", "compile", "-C", "build", cwd=project, CCACHE_BASEDIR=project)
        self.assert_greets(project / "build/hello")

        self.assertEqual(os.listdir(project / "build/subprojects/railyard"), ["src"])
        run("meson", "install", "-C", "build", "--destdir", self.scratch / "root", cwd=project)
        files = (path for path in (self.scratch / "root").rglob("*") if path.is_file())
        self.assertEqual({file.name.partition(".")[0] for file in files}, {"hello", "librailyard"})
