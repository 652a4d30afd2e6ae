"""The files' settings, probes and queries against real relays, Postgres, RabbitMQ and Prometheus."""

import json
import re
from pathlib import Path

from deployment.checks import ALERTS, COMPOSE, DASHBOARD, KUBERNETES, SLOT, UNIT, Checks, eventually
from deployment.files import compose_config
from deployment.prometheus import Prometheus, metric_names
from harness.network import HOST, get
from harness.process import require, run
from harness.servers import Postgres, RabbitMQ
from harness.workspace import ROOT, Workspace


def dashboard_targets(path: Path) -> list[tuple[str, str]]:
    """Each query with Grafana's variables filled in, and its legend."""
    return [
        (target["expr"].replace("$slot", SLOT).replace("$__rate_interval", "1m"), target["legendFormat"])
        for panel in json.loads(path.read_text())["panels"]
        for target in panel["targets"]
    ]


def start_servers(workspace: Workspace) -> tuple[str, str]:
    """Starts Postgres and RabbitMQ as docker-compose.yml configures them, and returns their URLs."""
    project = compose_config(ROOT / COMPOSE)
    services = project["services"]
    configs = project["configs"]

    home = workspace.write("rabbitmq/definitions.json", configs["rabbitmq-definitions"]["content"]).parent
    rabbitmq = RabbitMQ(workspace, configs["rabbitmq-settings"]["content"].replace("/etc/rabbitmq", str(home)))
    address = f"{HOST}:{rabbitmq.amqp_port}"
    amqp_url = services["relay"]["environment"]["OUTBOX_CDC_AMQP_URL"].replace("rabbitmq:5672", address)
    require(f"@{address}" in amqp_url, f"{COMPOSE} no longer names the broker rabbitmq:5672")

    postgres = Postgres(workspace, *(word for word in services["postgres"]["command"] if "=" in word))
    postgres.wait_until_ready()
    rabbitmq.wait_until_ready()
    return postgres.url("postgres"), amqp_url


def check_live(checks: Checks, relay: Path) -> None:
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
        checks.validate(file, known_variables, ("OUTBOX_CDC_AMQP_URL", "OUTBOX_CDC_AMPQ_URL", "AMPQ"))

    workspace = checks.workspace
    active = f"{HOST}:{workspace.port()}"
    standby = f"{HOST}:{workspace.port()}"
    prometheus = Prometheus(workspace, [active, standby])
    database_url, amqp_url = start_servers(workspace)
    services = compose_config(ROOT / COMPOSE)["services"]
    run(relay, *services["init"]["command"], "--database-url", database_url, "--amqp-url", amqp_url)

    # The first relay gets the manifest's environment, and the second the compose file's command.
    variables = dict(re.findall(r"name: (OUTBOX_CDC_\w+)\s+value: (\S+)", (ROOT / KUBERNETES).read_text()))
    variables["OUTBOX_CDC_DATABASE_URL_FILE"] = str(workspace.write("database-url", f"{database_url}\n"))
    variables["OUTBOX_CDC_AMQP_URL_FILE"] = str(workspace.write("amqp-url", f"{amqp_url}\n"))
    variables["OUTBOX_CDC_LISTEN"] = active
    first = workspace.start(relay, variables=variables)
    eventually(lambda: prometheus.series('outbox_cdc_link_up{link="broker"} == 1'), prometheus.process, first)
    command = [standby if word.startswith("0.0.0.0:") else word for word in services["relay"]["command"]]
    urls = {"OUTBOX_CDC_DATABASE_URL": database_url, "OUTBOX_CDC_AMQP_URL": amqp_url}
    second = workspace.start(relay, *command, variables=urls)
    eventually(traffic_is_seen, first, second)

    checks.validate(KUBERNETES, probes_answer, ("/readyz", "/ready-z", "404"))
    checks.validate(ALERTS, alerts_name_real_metrics, ("outbox_cdc_failed_messages", "failed_messages", "not expose"))
    checks.validate(
        DASHBOARD,
        queries_return_data,
        ("outbox_cdc_slot_lag_bytes", "outbox_cdc_lag_bytes", "not expose"),
        ("sum(rate(", "sum((rate(", "parse error"),
        ("slot_lag_bytes{slot=", "slot_lag_bytes{name=", "no data"),
        ("{{reason}}", "{{cause}}", "lacks the label"),
    )
    with checks.check("a healthy pair raises no alert"):
        eventually(prometheus.require_alerts, first, second)
    with checks.check("SIGTERM exits 0 and the standby takes over"):
        if status := first.stop():
            raise first.failure(f"exited with {status}")
        eventually(lambda: prometheus.series(f'outbox_cdc_active{{instance="{standby}"}} == 1'), second)
    with checks.check("losing the last relay raises OutboxNoActiveRelay"):
        second.kill()
        eventually(lambda: prometheus.require_alerts("OutboxNoActiveRelay"))
