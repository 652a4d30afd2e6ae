"""The checks behind scripts/check-deploy, which installs the tools and puts them on PATH."""

import contextlib
import json
import math
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
DOCKERFILE = "Dockerfile"
COMPOSE = "docker-compose.yml"
KUBERNETES = "deploy/kubernetes.yaml"
UNIT = "deploy/outbox-cdc@.service"
ALERTS = "deploy/alerts.yml"
ALERT_TESTS = "deploy/alerts.test.yml"
DASHBOARD = "deploy/dashboard.json"
FILES = [DOCKERFILE, COMPOSE, KUBERNETES, UNIT, ALERTS, ALERT_TESTS, DASHBOARD]

SLOT = "orders_outbox"
PATIENCE_SECONDS = 60
# The caller's own database, broker, cluster and proxy must stay out of reach.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not re.match(r"OUTBOX_CDC|PG|DATABASE_URL|AMQP_URL|KUBE|ETCD|COMPOSE|DOCKER|.*_PROXY$", name.upper())
}
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Failure(Exception):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise Failure(message)


def run(*command: str | Path, silent: bool = False) -> str:
    """Returns stdout. With `silent`, a warning is a failure too."""
    done = subprocess.run(
        command,
        check=False,
        env=ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    output = done.stdout + done.stderr
    require(done.returncode == 0 and not (silent and output), f"{command[0]}: {output.strip()}")
    return done.stdout


def get(url: str) -> str:
    try:
        with HTTP.open(url, timeout=5) as response:
            return str(response.read().decode())
    except urllib.error.HTTPError as error:
        raise Failure(f"{urllib.parse.unquote_plus(url)}: {error.code} {error.read().decode()}") from error
    except OSError as error:
        raise Failure(f"{url}: {error}") from error


def stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Bench:
    """A scratch directory, the processes started in it, and the tally of checks."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self.cleanup = cleanup
        self.directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="outbox-deploy-")))
        # Started by root, Postgres runs as nobody.
        self.directory.chmod(0o711)
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self.passed = 0
        self.failed = 0

    def port(self) -> int:
        """Reserves a port: while this socket is bound, only a server that names the port can have it."""
        reservation = self.cleanup.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return int(reservation.getsockname()[1])

    def write(self, name: str, text: str) -> Path:
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def start(self, name: str, *command: str | Path, **variables: str) -> subprocess.Popen[bytes]:
        with (self.directory / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                command,
                env=ENVIRONMENT | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.cleanup.callback(stop, process)
        self.running[name] = process
        return process

    def log(self, name: str) -> str:
        return (self.directory / f"{name}.log").read_text(errors="replace")[-2000:]

    def wait_for(self, attempt: Callable[[], object]) -> None:
        """Repeats `attempt` until it raises no Failure."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            for name, process in self.running.items():
                require(process.poll() is None, f"{name} exited with {process.returncode}:\n{self.log(name)}")
            try:
                attempt()
                return
            except Failure:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.2)

    @contextlib.contextmanager
    def check(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Failure, subprocess.TimeoutExpired) as failure:
            self.failed += 1
            print(f"FAIL {name}\n{failure}", flush=True)
        else:
            self.passed += 1
            print(f"ok   {name}", flush=True)

    def copy(self, file: str, old: str, new: str) -> Path:
        """Copies the deployment files with one edit, and returns the edited file."""
        for name in FILES:
            self.write(f"copy/{name}", (ROOT / name).read_text())
        text = (ROOT / file).read_text()
        require(old in text, f"{file} no longer contains {old!r}")
        return self.write(f"copy/{file}", text.replace(old, new, 1))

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


def start_kubernetes(bench: Bench) -> list[str]:
    """Starts an API server without nodes or controllers, and returns the kubectl command for it."""
    home = bench.directory / "kubernetes"
    token = secrets.token_hex()
    tokens = bench.write("kubernetes/tokens.csv", f"{token},admin,admin,system:masters\n")
    home.chmod(0o700)
    key = bench.write("kubernetes/accounts.key", run("openssl", "genrsa", "2048"))
    etcd, peer = (f"http://127.0.0.1:{bench.port()}" for _ in range(2))
    port = bench.port()
    bench.start(
        "etcd",
        "etcd",
        f"--data-dir={home}/etcd",
        f"--listen-client-urls={etcd}",
        f"--advertise-client-urls={etcd}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    )
    bench.wait_for(lambda: get(f"{etcd}/health"))
    bench.start(
        "kube-apiserver",
        "kube-apiserver",
        f"--etcd-servers={etcd}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--cert-dir={home}",
        f"--token-auth-file={tokens}",
        "--authorization-mode=RBAC",
        "--service-account-issuer=outbox-cdc",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    )
    return [
        "kubectl",
        f"--kubeconfig={bench.write('kubernetes/config', '')}",
        f"--cache-dir={home}/cache",
        f"--server=https://127.0.0.1:{port}",
        f"--certificate-authority={home}/apiserver.crt",
        f"--token={token}",
    ]


def check_files(bench: Bench) -> None:
    def systemd_analyze(path: Path) -> None:
        # It insists that the program exists, and only warns of a setting that it does not understand.
        text = path.read_text().replace("/usr/local/bin/outbox-cdc ", f"{shutil.which('true')} ")
        unit = bench.write(f"systemd/outbox-cdc@{SLOT}.service", text)
        run("systemd-analyze", "verify", "--recursive-errors=no", unit, silent=True)

    def server_dry_run(path: Path) -> None:
        run(*kubectl, "apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename", path)

    kubectl = start_kubernetes(bench)
    bench.validate(DOCKERFILE, hadolint, ("USER 10001:10001", "USER root", "DL3002"))
    bench.validate(
        COMPOSE,
        compose_config,
        ("stop_grace_period:", "stop_grace:", "stop_grace"),
        ("127.0.0.1:5432:5432", "5432:5432", "beyond loopback"),
    )
    bench.validate(UNIT, systemd_analyze, ("RestartSec=", "RestartSecs=", "RestartSecs"))
    bench.validate(ALERTS, promtool_check, ("max_over_time(", "max_over(", "max_over"))
    bench.validate(ALERTS, promtool_test, ("> 0.75", "> 7.5", "OutboxSlotNearInvalidation"))

    bench.wait_for(lambda: run(*kubectl, "get", "--raw", "/readyz"))
    bench.wait_for(lambda: run(*kubectl, "label", "namespace/default", "pod-security.kubernetes.io/warn=restricted"))
    # Admission learns of the label through a watch, a moment later.
    bench.wait_for(lambda: require_pod_security(kubectl))
    bench.validate(
        KUBERNETES,
        server_dry_run,
        ("readinessProbe:", "readyProbe:", "unknown field"),
        ("memory: 256Mi", "memory: 1Mi", "memory limit"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
    )
    for name in ["kube-apiserver", "etcd"]:
        stop(bench.running.pop(name))


def require_pod_security(kubectl: list[str]) -> None:
    try:
        run(*kubectl, "create", "deployment", "lax", "--image=lax", "--dry-run=server", "--warnings-as-errors")
    except Failure as failure:
        require("PodSecurity" in str(failure), str(failure))
    else:
        raise Failure("the namespace admits a pod without a security context")


class Prometheus:
    def __init__(self, bench: Bench, targets: list[str]) -> None:
        address = f"127.0.0.1:{bench.port()}"
        self.url = f"http://{address}"
        settings = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [str(ROOT / ALERTS)],
            "scrape_configs": [{"job_name": "outbox-cdc", "static_configs": [{"targets": targets}]}],
        }
        bench.start(
            "prometheus",
            "prometheus",
            f"--config.file={bench.write('prometheus.json', json.dumps(settings))}",
            f"--storage.tsdb.path={bench.directory}/prometheus",
            f"--web.listen-address={address}",
        )

    def api(self, path: str, **parameters: str) -> Any:
        return json.loads(get(f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"))["data"]

    def series(self, query: str) -> list[dict[str, str]]:
        """The labels of each series that has a value. A quantile of no observations is NaN, which is none."""
        found = self.api("query", query=query)["result"]
        labels = [series["metric"] for series in found if not math.isnan(float(series["value"][1]))]
        require(labels, f"no data for {query}")
        return labels

    def rules(self) -> list[Any]:
        return [rule for group in self.api("rules")["groups"] for rule in group["rules"]]

    def require_alerts(self, *expected: str) -> None:
        """Pending counts: waiting out `for` is left to promtool."""
        rules = self.rules()
        require(all(rule["health"] == "ok" for rule in rules), f"a rule cannot be evaluated: {rules}")
        raised = {rule["name"] for rule in rules if rule["alerts"]}
        require(raised == set(expected), f"the alerts are {sorted(raised)}, not {sorted(expected)}")


def metric_names(query: str) -> set[str]:
    """What is left of a query's words without strings, labels, ranges, functions and keywords."""
    bare = re.sub(r'"[^"]*"', "", query)
    bare = re.sub(r"\{.*?\}|\[.*?\]|\b(by|without|on|ignoring|group_left|group_right)\s*\(.*?\)", " ", bare)
    bare = re.sub(r"\b(and|or|unless|offset|bool|group_left|group_right)\b|\w+\s*\(", " ", bare)
    return set(re.findall(r"\b[a-zA-Z_][\w:]*", bare))


def dashboard_targets(path: Path) -> list[tuple[str, str]]:
    """Each query with Grafana's variables filled in, and its legend."""
    return [
        (target["expr"].replace("$slot", SLOT).replace("$__rate_interval", "1m"), target["legendFormat"])
        for panel in json.loads(path.read_text())["panels"]
        for target in panel["targets"]
    ]


def start_servers(bench: Bench) -> tuple[str, str]:
    """Starts Postgres and RabbitMQ as docker-compose.yml configures them, and returns their URLs."""
    project = compose_config(ROOT / COMPOSE)
    services, configs = project["services"], project["configs"]

    home = bench.directory / "rabbitmq"
    bench.write("rabbitmq/definitions.json", configs["rabbitmq-definitions"]["content"])
    bench.write("rabbitmq/extra.conf", configs["rabbitmq-settings"]["content"].replace("/etc/rabbitmq", str(home)))
    ports = [str(bench.port()) for _ in range(4)]
    bench.start("rabbitmq", ROOT / "scripts/run-rabbitmq", home, "deploy", *ports)
    amqp_url = services["relay"]["environment"]["OUTBOX_CDC_AMQP_URL"].replace("rabbitmq:5672", f"127.0.0.1:{ports[0]}")
    require("@127.0.0.1:" in amqp_url, f"{COMPOSE} no longer names the broker rabbitmq:5672")

    port = str(bench.port())
    settings = [word for word in services["postgres"]["command"] if "=" in word]
    postgres = bench.start("postgres", ROOT / "scripts/run-postgres", bench.directory / "postgres", port, *settings)
    # Its children have process groups of their own, and it has shared memory to release.
    bench.cleanup.callback(postgres.wait)
    bench.cleanup.callback(postgres.send_signal, signal.SIGQUIT)
    database_url = f"postgres://postgres@127.0.0.1:{port}/postgres"
    bench.wait_for(lambda: run("pg_isready", "--dbname", database_url))
    return database_url, amqp_url


def check_live(bench: Bench, relay: Path) -> None:
    def known_variables(path: Path) -> None:
        # The relay would ignore a misspelt one.
        pattern = r"OUTBOX_CDC_\w+"
        unknown = set(re.findall(pattern, path.read_text())) - set(re.findall(pattern, run(relay, "run", "--help")))
        require(not unknown, f"the relay does not read {sorted(unknown)}")

    def probes_answer(path: Path) -> None:
        probes = re.findall(r"httpGet:\s+path: (\S+)", path.read_text())
        require(len(probes) == 2, f"expected two probes, found {probes}")
        for address in (active, standby):
            for probe in probes:
                get(f"http://{address}{probe}")

    def require_exposed(query: str) -> None:
        exposed = set(re.findall(r"^\w+", get(f"http://{active}/metrics"), re.MULTILINE))
        require(metric_names(query) <= exposed, f"the relay does not expose {sorted(metric_names(query) - exposed)}")

    def alerts_name_real_metrics(path: Path) -> None:
        queries = re.findall(r"expr: \|?(.*?)\n\s+for:", path.read_text(), re.DOTALL)
        require(len(queries) == len(prometheus.rules()), "every rule needs `expr` and then `for`")
        for query in queries:
            prometheus.api("query", query=query)
            require_exposed(query)

    def queries_return_data(path: Path) -> None:
        for query, legend in dashboard_targets(path):
            require_exposed(query)
            for labels in prometheus.series(query):
                require(set(re.findall(r"{{(\w+)}}", legend)) <= set(labels), f"{query} lacks the label {legend}")
        for variable in json.loads(path.read_text())["templating"]["list"]:
            if match := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
                require(all(match[2] in labels for labels in prometheus.series(match[1])), f"no values for {match[0]}")

    def insert() -> None:
        columns = "aggregate_type, aggregate_id, event_type, payload_json"
        statement = f"INSERT INTO outbox_messages ({columns}) VALUES ('order', '1', 'order.confirmed', '{{}}')"
        run("psql", "--no-psqlrc", "--command", statement, database_url)

    def traffic_is_seen() -> None:
        insert()
        prometheus.series("rate(outbox_cdc_commit_to_ack_seconds_count[1m]) > 0")
        prometheus.series("count(count_over_time(outbox_cdc_active[1m]) >= 2) == 2")

    for file in (COMPOSE, KUBERNETES, UNIT):
        bench.validate(file, known_variables, ("OUTBOX_CDC_AMQP_URL", "OUTBOX_CDC_AMPQ_URL", "AMPQ"))

    active, standby = (f"127.0.0.1:{bench.port()}" for _ in range(2))
    prometheus = Prometheus(bench, [active, standby])
    database_url, amqp_url = start_servers(bench)
    services = compose_config(ROOT / COMPOSE)["services"]
    run(relay, *services["init"]["command"], "--database-url", database_url, "--amqp-url", amqp_url)

    # The first relay gets the manifest's environment, and the second the compose file's command.
    variables = dict(re.findall(r"name: (OUTBOX_CDC_\w+)\s+value: (\S+)", (ROOT / KUBERNETES).read_text()))
    variables["OUTBOX_CDC_DATABASE_URL_FILE"] = str(bench.write("database-url", f"{database_url}\n"))
    variables["OUTBOX_CDC_AMQP_URL_FILE"] = str(bench.write("amqp-url", f"{amqp_url}\n"))
    variables["OUTBOX_CDC_LISTEN"] = active
    bench.start("active", relay, **variables)
    bench.wait_for(lambda: prometheus.series('outbox_cdc_link_up{link="broker"} == 1'))
    command = [standby if word.startswith("0.0.0.0:") else word for word in services["relay"]["command"]]
    bench.start("standby", relay, *command, OUTBOX_CDC_DATABASE_URL=database_url, OUTBOX_CDC_AMQP_URL=amqp_url)
    bench.wait_for(traffic_is_seen)

    bench.validate(KUBERNETES, probes_answer, ("/readyz", "/ready-z", "404"))
    bench.validate(ALERTS, alerts_name_real_metrics, ("outbox_cdc_failed_messages", "failed_messages", "not expose"))
    bench.validate(
        DASHBOARD,
        queries_return_data,
        ("outbox_cdc_slot_lag_bytes", "outbox_cdc_lag_bytes", "not expose"),
        ("sum(rate(", "sum((rate(", "parse error"),
        ("slot_lag_bytes{slot=", "slot_lag_bytes{name=", "no data"),
        ("{{reason}}", "{{cause}}", "lacks the label"),
    )
    with bench.check("a healthy pair raises no alert"):
        bench.wait_for(prometheus.require_alerts)
    with bench.check("SIGTERM exits 0 and the standby takes over"):
        process = bench.running.pop("active")
        process.terminate()
        require(process.wait(PATIENCE_SECONDS) == 0, f"exited with {process.returncode}:\n{bench.log('active')}")
        bench.wait_for(lambda: prometheus.series(f'outbox_cdc_active{{instance="{standby}"}} == 1'))
    with bench.check("losing the last relay raises OutboxNoActiveRelay"):
        stop(bench.running.pop("standby"))
        bench.wait_for(lambda: prometheus.require_alerts("OutboxNoActiveRelay"))


def main() -> int:
    parts = sys.argv[1:] or ["files", "live"]
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    with contextlib.ExitStack() as cleanup:
        bench = Bench(cleanup)
        if "files" in parts:
            with bench.check("the file checks ran to the end"):
                check_files(bench)
        if "live" in parts:
            with bench.check("the live checks ran to the end"):
                check_live(bench, Path(os.environ["OUTBOX_CDC"]).resolve())
    print(f"deploy: {bench.passed} passed, {bench.failed} failed")
    return 1 if bench.failed else 0


if __name__ == "__main__":
    sys.exit(main())
