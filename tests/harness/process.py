"""Child processes, and waiting for what they do."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

PATIENCE_SECONDS = 60
# The caller's own database, broker, cluster, proxy and relay settings must stay out of reach.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not re.match(r"OUTBOX_CDC|PG|RABBITMQ_|DATABASE_URL|AMQP_URL|KUBE|ETCD|COMPOSE|DOCKER|.*_PROXY$", name.upper())
}

Command = Sequence[str | Path]
Variables = Mapping[str, str]
T = TypeVar("T")


class Failure(Exception):
    """One test, check or measurement cannot go on. The others still run."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Failure(message)


def wait_for(condition: Callable[[], T | None], what: str, seconds: float = PATIENCE_SECONDS) -> T:
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        require(time.monotonic() < deadline, f"waited {seconds:g} s for {what}")
        time.sleep(0.02)
    return value


def exit_on_signals() -> None:
    """Makes a signal unwind the stack. Children have their own process groups, and would otherwise stay."""
    endings = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def unwind(number: int, _frame: object) -> None:
        # A second signal would cut the clean-up short.
        for ending in endings:
            signal.signal(ending, signal.SIG_IGN)
        sys.exit(128 + number)

    for ending in endings:
        signal.signal(ending, unwind)


def attempt(*command: str | Path, variables: Variables | None = None) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end, whatever its exit status is."""
    try:
        return subprocess.run(
            command,
            env={**ENVIRONMENT, **(variables or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired as timeout:
        raise Failure(f"{timeout}\n{(timeout.stderr or b'').decode(errors='replace')}") from None


def run(*command: str | Path, variables: Variables | None = None) -> str:
    """Returns the stdout of a command that must succeed."""
    done = attempt(*command, variables=variables)
    require(done.returncode == 0, f"{command[0]}: {(done.stdout + done.stderr).strip()}")
    return done.stdout


class Process:
    """A child in its own process group, with its output in a file. The group ends with the `with` block."""

    def __init__(self, command: Command, log: Path, variables: Variables | None = None) -> None:
        self.name = Path(command[0]).name
        self.log = log
        with log.open("wb") as output:
            self.launched = time.monotonic()
            self.child = subprocess.Popen(
                command,
                env={**ENVIRONMENT, **(variables or {})},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def alive(self) -> bool:
        return self.child.poll() is None

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def failure(self, what: str) -> Failure:
        return Failure(f"{self.name} {what}:\n{self.output()[-2000:]}")

    def check(self) -> None:
        """Raises unless the process is still running."""
        if not self.alive():
            raise self.failure(f"exited with {self.child.returncode}")

    def wait_for_output(self, text: str, seconds: float = PATIENCE_SECONDS) -> None:
        with contextlib.suppress(Failure):
            wait_for(lambda: not self.alive() or text in self.output(), text, seconds)
        if text not in self.output():
            self.check()
            raise self.failure(f"did not print '{text}' in {seconds:g} s")

    def tell(self, line: str) -> None:
        self.check()
        assert self.child.stdin
        self.child.stdin.write(f"{line}\n".encode())

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Asks for a clean exit, and returns the exit status."""
        self.child.send_signal(how)
        wait_for(lambda: not self.alive(), f"{self.name} to stop")
        return self.child.wait()

    def kill(self) -> None:
        # Until the leader is reaped, its id cannot pass to another group.
        if self.child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()
        assert self.child.stdin
        self.child.stdin.close()
