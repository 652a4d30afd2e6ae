"""A child process whose CPU time and memory are read from /proc."""

import contextlib
import os
import select
import time
from pathlib import Path

from harness.process import Process


def cpu_clock(pid: int) -> float:
    """All threads' CPU time, from the clock that clock_getcpuclockid(3) names: /proc counts in 10 ms ticks."""
    return time.clock_gettime(~pid << 3 | 2)


class Metered(Process):
    # The last readings, which outlive the process.
    cpu = 0.0
    peak = 0.0

    def cpu_seconds(self) -> float:
        with contextlib.suppress(OSError):
            self.cpu = cpu_clock(self.child.pid)
        return self.cpu

    def peak_megabytes(self) -> float:
        """The resident high-water mark. wait4(2) would count the interpreter that the child was forked from."""
        with contextlib.suppress(IndexError, OSError):
            self.peak = int(Path(f"/proc/{self.child.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        return self.peak

    def compiler_seconds(self) -> float:
        """The CPU time of a JVM's just-in-time compiler threads."""
        nanoseconds = 0
        for thread in Path(f"/proc/{self.child.pid}").glob("task/*"):
            with contextlib.suppress(OSError):
                if "CompilerThre" in (thread / "comm").read_text():
                    nanoseconds += int((thread / "schedstat").read_text().split()[0])
        return nanoseconds / 1e9

    def sample(self) -> None:
        """Notes the figures that go when the process does, and raises if it has failed."""
        if self.child.returncode is None:
            self.cpu_seconds()
            self.peak_megabytes()
        if self.child.poll():
            self.check()

    def finish(self, seconds: float = 600) -> float:
        """Waits for a successful exit, sampling memory meanwhile. Returns the seconds since the launch."""
        deadline = time.monotonic() + seconds
        if self.alive():
            with os.fdopen(os.pidfd_open(self.child.pid)) as exited:
                while not select.select([exited], [], [], 0.02)[0]:
                    self.peak_megabytes()
                    if time.monotonic() > deadline:
                        raise self.failure(f"did not finish in {seconds:g} s")
        elapsed = time.monotonic() - self.launched
        if self.child.wait():
            self.check()
        return elapsed
