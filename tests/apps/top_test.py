"""railyard top, on a pseudo-terminal and into a pipe."""

import fcntl
import json
import os
import re
import select
import signal
import struct
import subprocess
import termios

from harness import PATIENCE_S, ProgramTest

HOME, END = b"\x1b[H", b"\x1b[J"
TAKE, GIVE_BACK = b"\x1b[?1049h\x1b[?25l", b"\x1b[?25h\x1b[?1049l"


class OnATerminal(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.node = self.daemon("--net", "shm,tcp0(lo)")
        self.keys, self.terminal = os.openpty()
        self.addCleanup(os.close, self.keys)
        self.addCleanup(os.close, self.terminal)
        self.modes = termios.tcgetattr(self.terminal)
        self.output = b""
        self.resize(24, 80)

    def resize(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def top(self, *words: str, **variables: str) -> "subprocess.Popen[bytes]":
        command = ["env", "--default-signal", str(self.programs / "railyard"), "top", *words]
        command += ["--name", self.node.name]
        env = self.env | {"TERM": "xterm", "LC_ALL": "C.UTF-8", "NO_COLOR": ""} | variables
        # A group of its own is not orphaned, and so can be stopped.
        process = subprocess.Popen(
            command, env=env, stdin=self.terminal, stdout=self.terminal, process_group=0
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def read(self) -> bytes:
        while select.select([self.keys], [], [], 0)[0]:
            self.output += os.read(self.keys, 1 << 16)
        return self.output

    def screen(self) -> str:
        """The last whole frame, without its colours."""
        frame = self.read().rpartition(END)[0].rpartition(HOME)[2].decode()
        return re.sub("\x1b\\[\\d*[mK]|\r", "", frame)

    def wait_for(self, pattern: str) -> list[str]:
        screens = [""]

        def shown() -> object:
            screens[0] = self.screen()
            return re.search(pattern, screens[0])

        self.wait_until(shown, f"the screen has {pattern}")
        return screens[0].split("\n")

    def assert_given_back(self) -> None:
        self.wait_until(lambda: self.read().endswith(GIVE_BACK), "the screen is given back")
        self.wait_until(lambda: termios.tcgetattr(self.terminal) == self.modes, "keys echo again")

    def test_it_follows_load_and_health_until_q(self) -> None:
        top = self.top("-i", "50ms")
        self.wait_for(r"(?s)0@shm +up +\[█+\] 1000 +\[ +\] +0%.*no peers")
        self.start("railyard-perf", "lat", self.node.address, "--seconds", "1h")
        self.wait_for(r"(?s)0@shm [^\n]*1000 +\[[█-▏][^\n]*iB/s.*PEER.*1 active")
        self.succeeds("railyard", "fault", "fail", "tcp0", "--name", self.node.name)
        self.wait_for(r"@tcp .*\[ +\] +0 +\[ +\]")
        self.assertIn(b"\x1b[31m", self.output)
        os.write(self.keys, b"q")
        self.assert_given_back()
        self.assertEqual(top.wait(PATIENCE_S), 0)

    def test_q_does_not_wait_for_an_answer(self) -> None:
        top = self.top("-i", "50ms")
        self.wait_until(lambda: self.read().count(b"RAIL") > 10, "it has drawn for a while")
        self.node.process.send_signal(signal.SIGSTOP)
        self.addCleanup(self.node.process.send_signal, signal.SIGCONT)
        self.wait_for("not answer")
        os.write(self.keys, b"q")
        self.assert_given_back()
        self.assertEqual(top.wait(PATIENCE_S), 0)

    def test_it_fits_the_window_and_scrolls(self) -> None:
        top = self.top("-i", "1h")
        self.assertEqual(len(self.wait_for("q quits$")), 24)
        self.resize(5, 50)
        top.send_signal(signal.SIGWINCH)
        lines = self.wait_for(r"0 above, 6 below")
        self.assertEqual((len(lines), max(map(len, lines)) < 50), (5, True), lines)
        for keys, above in ((b"j", 1), (b"\x1b[B", 2), (b"   ", 6), (b"\x1b[5~", 3), (b"kkkk", 0)):
            os.write(self.keys, keys)
            self.wait_for(rf"\({above} above")
        self.resize(1, 2)
        top.send_signal(signal.SIGWINCH)
        self.wait_for(r"\At\Z")

    def test_signals_give_the_terminal_back(self) -> None:
        top = self.top("-i", "1h")
        self.wait_for("q quits")
        top.send_signal(signal.SIGTSTP)
        self.assert_given_back()
        self.wait_until(lambda: os.waitid(os.P_PID, top.pid, os.WSTOPPED | os.WNOHANG), "it stops")
        top.send_signal(signal.SIGCONT)
        self.wait_until(lambda: self.read().count(TAKE) == 2, "it takes the screen again")
        top.send_signal(signal.SIGINT)
        self.assert_given_back()
        self.assertEqual(top.wait(PATIENCE_S), 0)

    def test_it_waits_for_a_node_that_is_stopped_or_restarted(self) -> None:
        self.top("-i", "50ms")
        self.wait_for("RAIL")
        self.node.process.send_signal(signal.SIGSTOP)
        self.addCleanup(self.node.process.send_signal, signal.SIGCONT)
        self.assertNotIn("RAIL", "".join(self.wait_for("not answer")))
        self.node.process.send_signal(signal.SIGCONT)
        self.stop(self.node.process)
        self.wait_for("waiting: no node")
        again = self.start("railyardd", "--name", self.node.name, "--listen", "127.0.0.1:0")
        self.wait_for(rf"(?s){self.ready_address(again)}.*0 B/s")
        self.stop(again)

    def test_a_plain_terminal_gets_ascii_and_no_colour(self) -> None:
        top = self.top("-i", "10ms", "-c", "2", LC_ALL="C", NO_COLOR="1")
        self.assert_given_back()
        self.assertEqual(top.wait(PATIENCE_S), 0)
        self.assertRegex(self.screen(), r"\[#+\] 1000")
        self.assertNotRegex(self.output, rb"[\x80-\xff]|\x1b\[\d*m")


class IntoAPipe(ProgramTest):
    def test_frames_follow_each_other(self) -> None:
        name = self.daemon("--net", "shm").name
        for count, words in ((1, ["-i", "10ms"]), (3, ["-i", "10ms", "--count", "3"])):
            text = self.succeeds("railyard", "top", "--name", name, *words)
            self.assertEqual(len(re.findall(r"(?m)^0@shm .*\[#+\] 1000 .* 0 B/s", text)), count)
            self.assertNotRegex(text, "[^ -~\n]")

    def test_json_is_a_status_a_line(self) -> None:
        name = self.daemon("--net", "shm").name
        text = self.succeeds("railyard", "top", "--name", name, "-i", "10ms", "-c", 3, "--json")
        self.assertEqual([json.loads(line)["name"] for line in text.splitlines()], [name] * 3)

    def test_wrong_usage_and_no_node(self) -> None:
        top = ["railyard", "top", "--name", self.scratch.name.replace("_", "-")]
        self.fails(2, "10ms to 1h", *top, "-i", "1ms")
        self.fails(2, "--interval.*unit", *top, "-i", "5")
        self.assertEqual(self.fails(1, "no node", *top), "")
