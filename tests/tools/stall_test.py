"""tools/stall pauses a command's threads, and changes nothing else about it."""

import sys

from harness import ProgramTest

# It ends once its second thread has seen the first stopped by a tracer, and has signalled it then.
WATCHER = """
import os, pathlib, signal, sys, threading, time
def watch():
    while ") t " not in pathlib.Path(f"/proc/self/task/{os.getpid()}/stat").read_text():
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGUSR1)
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
threading.Thread(target=watch, daemon=True).start()
for _ in range(1000):
    time.sleep(0.1)
"""


class Stall(ProgramTest):
    def test_a_thread_is_paused_and_signals_and_the_status_get_through(self) -> None:
        errors = self.finish(self.start("stall", sys.executable, "-c", WATCHER), 7)[1]
        self.assertRegex(errors, r"^stall: paused a thread [1-9]\d* times\n$")
