"""Child processes, and waiting for what they do."""

import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self


class Failure(Exception):
    """A measurement cannot be completed. The others still run."""


def wait_for(condition: Callable[[], object], what: str, seconds: float = 30) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(f"waited {seconds:g} s for {what}")
        time.sleep(0.02)


def cpu_clock(pid: int) -> float:
    """All threads' CPU time, from the clock that clock_getcpuclockid(3) names: /proc counts in 10 ms ticks."""
    return time.clock_gettime(~pid << 3 | 2)


class Process:
    """A child in its own process group, with its output in a file. The group ends with the `with` block."""

    def __init__(self, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None) -> None:
        self.name = Path(command[0]).name
        self.log = log
        self.cpu = self.peak = 0.0
        with log.open("wb") as out:
            self.launched = time.monotonic()
            self.child = subprocess.Popen(
                command, env=env, stdin=subprocess.PIPE, stdout=out, stderr=out, bufsize=0, start_new_session=True
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.alive():
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()

    def alive(self) -> bool:
        return self.child.poll() is None

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def failure(self, what: str) -> Failure:
        return Failure(f"{self.name} {what}:\n{self.output()[-2000:]}")

    def check(self) -> None:
        if not self.alive():
            raise self.failure(f"exited with {self.child.returncode}")

    def wait_for_output(self, text: str, seconds: float = 30) -> None:
        wait_for(lambda: text in self.output() or not self.alive(), f"{self.name} to print '{text}'", seconds)
        self.check()

    def tell(self, line: str) -> None:
        self.check()
        assert self.child.stdin
        self.child.stdin.write(f"{line}\n".encode())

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

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        """Asks for a clean exit, and waits for it."""
        self.child.send_signal(how)
        wait_for(lambda: not self.alive(), f"{self.name} to stop")
