"""Validation of the files in deploy/ by the programs that read them."""

import json
import re
import shutil
import socket
import subprocess
import tomllib
import urllib.parse
import urllib.request
from contextlib import ExitStack, suppress
from math import isfinite
from pathlib import Path

import pytest

from tools.faults.harness import HITFINDER_COMMAND, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
RULES = (DEPLOY / "prometheus/rules.yml").read_text()
DASHBOARD = (DEPLOY / "grafana/dashboards/hitfinder.json").read_text()
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def find_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


def run_program(name, *arguments, **options):
    command = [find_program(name), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def fetch_text(url):
    with suppress(OSError), OPENER.open(url, timeout=30) as response:
        return response.read().decode()
    return ""


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_promtool_accepts_the_configuration():
    run_program("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")


def test_the_alert_rules_pass_their_promtool_tests():
    run_program("promtool", "test", "rules", DEPLOY / "prometheus/rules_test.yml")


def test_each_alert_has_a_test_and_an_action():
    alerts = re.findall(r"- alert: (\w+)", RULES)
    tested = re.findall(r"- alertname: (\w+)", (DEPLOY / "prometheus/rules_test.yml").read_text())
    assert alerts == tested
    assert RULES.count("action: ") == len(alerts)


def test_the_compose_file_is_valid_on_loopback_and_without_a_password():
    text = run_program(
        "docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format", "json"
    )
    services = json.loads(text)["services"].values()
    assert [port["host_ip"] for service in services for port in service["ports"]] == [
        "127.0.0.1"
    ] * 3
    mounts = [
        volume for service in services for volume in service["volumes"] if volume["type"] == "bind"
    ]
    assert all(Path(mount["source"]).is_dir() and mount["read_only"] for mount in mounts)
    assert "password" not in text.lower()
    assert '"GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION": "true"' in text


def test_the_dashboard_is_what_its_script_builds():
    pytest.importorskip("grafana_foundation_sdk")
    from tools.dashboard import build_dashboard

    assert build_dashboard() == DASHBOARD


def test_the_dashboard_refresh_interval_is_one_that_grafana_starts_a_timer_for():
    dashboard = json.loads(DASHBOARD)
    assert dashboard["refresh"] in dashboard["timepicker"]["refresh_intervals"]
    assert int(dashboard["refresh"].removesuffix("s")) >= 5  # Grafana's min_refresh_interval


def test_the_dockerfile_names_only_extras_that_exist():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]
    (extras,) = re.findall(r"EXTRAS=\[(.*?)\]", (DEPLOY / "Dockerfile").read_text())
    assert set(extras.split(",")) <= project["optional-dependencies"].keys()


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """The URLs of a running demo and of a Prometheus that scrapes it, configured from deploy/."""
    directory = shutil.copytree(DEPLOY / "prometheus", tmp_path_factory.mktemp("stack") / "etc")
    demo, prometheus, config = (
        find_free_address(),
        find_free_address(),
        directory / "prometheus.yml",
    )
    text = config.read_text().replace("hitfinder:9100", demo)
    config.write_text(re.sub(r"_interval: \w+", "_interval: 500ms", text))
    commands = [
        [
            find_program("prometheus"),
            f"--config.file={config}",
            f"--web.listen-address={prometheus}",
        ],
        [
            *HITFINDER_COMMAND,
            "demo",
            "--frames",
            "0",
            "--rate",
            "10",
            "--workers",
            "1",
            "--http",
            demo,
        ],
    ]
    commands[0].append(f"--storage.tsdb.path={directory / 'data'}")
    with ExitStack() as cleanup:
        for command in commands:
            process = cleanup.enter_context(subprocess.Popen(command, cwd=directory))
            cleanup.callback(process.kill)
        wait_until(lambda: fetch_text(f"http://{demo}/readyz"), "the demo", 280)
        yield f"http://{demo}", f"http://{prometheus}"


@pytest.mark.slow
def test_every_query_has_data_from_the_demo(stack):
    _, prometheus = stack
    panels = json.loads(DASHBOARD)["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    pending_queries = {query for query in queries if "hitfinder_gpu_" not in query}
    assert len(pending_queries) == len(set(queries)) - 2
    pending_queries |= set(re.findall(r"- record: (\S+)", RULES))

    def has_data(query):
        query = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
        response = fetch_text(
            f"{prometheus}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        )
        results = json.loads(response)["data"]["result"] if response else []
        return any(isfinite(float(result["value"][1])) for result in results)

    def all_have_data():
        pending_queries.difference_update(list(filter(has_data, pending_queries)))
        return not pending_queries

    with suppress(TimeoutError):
        wait_until(all_have_data)
    assert pending_queries == set()


@pytest.mark.slow
def test_the_demo_exports_valid_metrics_with_every_queried_name(stack):
    metrics = fetch_text(f"{stack[0]}/metrics")
    run_program("promtool", "check", "metrics", input=metrics)
    names = set(re.findall(r"(?<![:\w])hitfinder_\w+", RULES + DASHBOARD))
    assert {name for name in names if name not in metrics} == set()


@pytest.mark.slow
def test_the_page_shows_the_demo(page, stack):
    from playwright.sync_api import expect

    page.goto(stack[0])
    expect(page.locator("#caption")).to_contain_text("spots")
    frames = page.locator("#speed-note")
    expect(frames).not_to_have_text(frames.inner_text())
    expect(page.locator("#groups")).to_contain_text("pump on")
