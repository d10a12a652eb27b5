"""The command on a pseudo-terminal of its own."""

import io
import pty
import termios

from pexpect.fdpexpect import fdspawn

from tests.forked import start_python


class Terminal(fdspawn):
    """As much of `pexpect.spawn` as the tests use, for a fork. `logfile_read` has all that was shown."""

    def __init__(self, *argv):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        with open(theirs, "rb") as end:
            self.process = start_python("-m", "espy", *argv, stdin=end, stdout=end, stderr=end)
        super().__init__(ours, encoding="utf-8", timeout=60)
        self.logfile_read = io.StringIO()

    def sendintr(self):
        self.send("\x03")

    def sendeof(self):
        self.send("\x04")

    def kill(self, number):
        self.process.send_signal(number)

    def wait(self):
        return self.process.wait()

    def close(self):
        self.process.kill()
        self.process.wait()
        super().close()
