"""The files under test, and the tally of checks on them and on broken copies."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.process import PATIENCE_SECONDS, Failure, Process, require
from harness.workspace import ROOT, Workspace

DOCKERFILE = "Dockerfile"
COMPOSE = "docker-compose.yml"
KUBERNETES = "deploy/kubernetes.yaml"
UNIT = "deploy/outbox-cdc@.service"
ALERTS = "deploy/alerts.yml"
ALERT_TESTS = "deploy/alerts.test.yml"
DASHBOARD = "deploy/dashboard.json"
FILES = [DOCKERFILE, COMPOSE, KUBERNETES, UNIT, ALERTS, ALERT_TESTS, DASHBOARD]

SLOT = "orders_outbox"


class Checks:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.passed = 0
        self.failed = 0

    @contextlib.contextmanager
    def check(self, name: str) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.failed += 1
            print(f"FAIL {name}\n{failure}", flush=True)
        else:
            self.passed += 1
            print(f"ok   {name}", flush=True)

    def copy(self, file: str, old: str, new: str) -> Path:
        """Copies the deployment files with one edit, and returns the edited file."""
        for name in FILES:
            self.workspace.write(f"copy/{name}", (ROOT / name).read_text())
        text = (ROOT / file).read_text()
        require(old in text, f"{file} no longer contains {old!r}")
        return self.workspace.write(f"copy/{file}", text.replace(old, new, 1))

    def validate(self, file: str, validator: Callable[[Path], object], *breakages: tuple[str, str, str]) -> None:
        """A breakage is an edit, from and to, and a part of the complaint that it must draw."""
        with self.check(f"{file}: {validator.__name__}"):
            validator(ROOT / file)
        for old, new, complaint in breakages:
            with self.check(f"{file}: {validator.__name__} rejects {new!r}"):
                broken = self.copy(file, old, new)
                try:
                    validator(broken)
                except Failure as failure:
                    require(complaint in str(failure), f"rejected for another reason: {failure}")
                else:
                    raise Failure("the broken copy was accepted")


def eventually(attempt: Callable[[], object], *needed: Process) -> None:
    """Repeats `attempt` until it raises no Failure, or one of the processes that it needs has ended."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        for process in needed:
            process.check()
        try:
            attempt()
            return
        except Failure:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.2)
