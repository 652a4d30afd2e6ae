"""Each file against its own validator."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from deployment.checks import ALERT_TESTS, ALERTS, COMPOSE, DOCKERFILE, KUBERNETES, SLOT, UNIT, Checks
from deployment.kubernetes import Kubernetes
from harness.process import attempt, require, run


def hadolint(path: Path) -> None:
    run("hadolint", "--no-color", path)


def compose_config(path: Path) -> Any:
    project = json.loads(run("docker-compose", "--file", path, "config", "--format", "json"))
    for name, service in project["services"].items():
        for port in service.get("ports", []):
            require(port.get("host_ip") == "127.0.0.1", f"{name} publishes a port beyond loopback")
    return project


def promtool_check(path: Path) -> None:
    run("promtool", "check", "rules", path)


def promtool_test(path: Path) -> None:
    tests = path.with_name(Path(ALERT_TESTS).name)
    run("promtool", "test", "rules", tests)
    for alert in re.findall(r"- alert: (\w+)", path.read_text()):
        for outcome, ending in [("firing", r"\n"), ("quiet", r" \[\]")]:
            pattern = rf"alertname: {alert}\s+eval_time: \w+\s+exp_alerts:{ending}"
            require(re.search(pattern, tests.read_text()), f"{alert} has no {outcome} test")


def check_files(checks: Checks) -> None:
    def systemd_analyze(path: Path) -> None:
        # It insists that the program exists, and only warns of a setting that it does not understand.
        text = path.read_text().replace("/usr/local/bin/outbox-cdc ", f"{shutil.which('true')} ")
        unit = checks.workspace.write(f"systemd/outbox-cdc@{SLOT}.service", text)
        done = attempt("systemd-analyze", "verify", "--recursive-errors=no", unit)
        complaints = done.stdout + done.stderr
        require(done.returncode == 0 and not complaints, f"systemd-analyze: {complaints.strip()}")

    kubernetes = Kubernetes(checks.workspace)
    checks.validate(DOCKERFILE, hadolint, ("USER 10001:10001", "USER root", "DL3002"))
    checks.validate(
        COMPOSE,
        compose_config,
        ("stop_grace_period:", "stop_grace:", "stop_grace"),
        ("127.0.0.1:5432:5432", "5432:5432", "beyond loopback"),
    )
    checks.validate(UNIT, systemd_analyze, ("RestartSec=", "RestartSecs=", "RestartSecs"))
    checks.validate(ALERTS, promtool_check, ("max_over_time(", "max_over(", "max_over"))
    checks.validate(ALERTS, promtool_test, ("> 0.75", "> 7.5", "OutboxSlotNearInvalidation"))

    kubernetes.wait_until_ready()
    checks.validate(
        KUBERNETES,
        kubernetes.server_dry_run,
        ("readinessProbe:", "readyProbe:", "unknown field"),
        ("memory: 256Mi", "memory: 1Mi", "memory limit"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
    )
    kubernetes.stop()
