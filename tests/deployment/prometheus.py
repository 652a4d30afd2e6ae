"""A Prometheus that scrapes the relays and evaluates the alerts."""

import json
import math
import re
import urllib.parse
from typing import Any

from deployment.checks import ALERTS
from harness.network import HOST, get
from harness.process import require
from harness.workspace import ROOT, Workspace


class Prometheus:
    def __init__(self, workspace: Workspace, targets: list[str]) -> None:
        address = f"{HOST}:{workspace.port()}"
        self.url = f"http://{address}"
        settings = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [str(ROOT / ALERTS)],
            "scrape_configs": [{"job_name": "outbox-cdc", "static_configs": [{"targets": targets}]}],
        }
        self.process = workspace.start(
            "prometheus",
            f"--config.file={workspace.write('prometheus.json', json.dumps(settings))}",
            f"--storage.tsdb.path={workspace.directory}/prometheus",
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
