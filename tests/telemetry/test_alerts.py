"""The alert rules, under promtool and in a real Prometheus that scrapes the real exporter."""

import os
import re
import shutil
import subprocess
from contextlib import suppress

import httpx
import pytest
from opentelemetry.sdk.metrics import MeterProvider

import sume_transport
from sume_transport.testing import faults, isolated

from ..service import free_port
from ..support import FOX, ROOT, until

pytestmark = pytest.mark.skipif(
    not shutil.which("promtool"), reason="promtool is missing: install Debian's `prometheus`"
)

ALERTS = {"SumeBalanceEmpty", "SumeJobsFailing", "SumeJournalSick", "SumeWebhooksRefused"}
CONFIG = """
global: {{scrape_interval: 1s, evaluation_interval: 1s}}
rule_files: ['{rules}']
scrape_configs: [{{job_name: shop, static_configs: [{{targets: ['127.0.0.1:{port}']}}]}}]
"""


@pytest.fixture
def portal():
    """Sync alone will do."""


def test_the_rules_pass_their_own_tests():
    command = ["promtool", "test", "rules", ROOT / "alerts/prometheus.test.yml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def scraped(tmp_path):
    """A meter provider, and a function that queries the Prometheus which scrapes it."""
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from prometheus_client import start_http_server

    provider = MeterProvider([PrometheusMetricReader()], shutdown_on_exit=False)
    exporter, _ = start_http_server(0, "127.0.0.1")
    config, address = tmp_path / "prometheus.yml", f"127.0.0.1:{free_port()}"
    rules = ROOT / "alerts/prometheus.yml"
    config.write_text(CONFIG.format(rules=rules, port=exporter.server_port))
    command = [
        "prometheus",
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path / 'data'}",
        f"--web.listen-address={address}",
    ]

    def query(text):
        with suppress(httpx.ConnectError):
            response = client.get("/api/v1/query", params={"query": text})
            if response.status_code != 503:  # which it answers while it starts
                return response.raise_for_status().json()["data"]["result"]
        return []

    with httpx.Client(base_url=f"http://{address}") as client, subprocess.Popen(command) as server:
        yield provider, query
        server.terminate()
    exporter.shutdown()
    exporter.server_close()
    provider.shutdown()


@pytest.mark.skipif(not os.environ.get("SUME_TEST_BACKENDS"), reason="`make backends` runs this")
def test_each_first_failure_fires_and_each_query_in_the_docs_has_an_answer(
    sandbox, connect, scraped, tmp_path
):
    provider, query = scraped
    caller = connect(meter_provider=provider, raise_on="never")
    until(lambda: query("up == 1"))
    assert query("ALERTS") == []

    sandbox.job_seconds, body = 30, {**FOX, "model": "kling-4"}
    sandbox.play(faults.error("rate_limited", retry_after=1))
    for _ in range(2):
        caller.run(json=body, operation="order-1")
    sandbox.fail_next("internal")
    with pytest.raises(sume_transport.JobFailed):
        caller.run(json=body)
    sandbox.balance_usd = 0
    caller.submit(json=body)
    with pytest.raises(sume_transport.InvalidWebhook):
        sume_transport.read_webhook(b"{}", {}, secret="s3cret", meter_provider=provider)
    (tmp_path / "notes").write_text("no journal")
    with isolated(tmp_path / "notes"), pytest.raises(sume_transport.JournalError):
        caller.submit(json=body)

    def firing():
        return {alert["metric"]["alertname"] for alert in query("ALERTS")}

    until(lambda: len(firing()) == 4)
    assert firing() == ALERTS
    page = (ROOT / "docs/observability.md").read_text()
    queries = re.findall(r"^\|.*\?.*`((?:sum|histogram_quantile)\b.*)` \|$", page, re.MULTILINE)
    assert len(queries) >= 5
    until(lambda: query("count_over_time(sume_journal_errors_total[1m]) > 1"))  # as rate() needs
    assert [text for text in queries if not query(text)] == []
