"""`kubectl stagewire`, metrics, alerts and the dashboard."""

import json
import re
import subprocess

import yaml

from dev import tools
from tests.cluster.helpers import CHART, edge, eventually, name_of, stage, template
from tests.specs import manifest

SOURCE = """
import contextlib, signal, stagewire
signal.signal(signal.SIGTERM, lambda *_: exit())
wire = stagewire.connect()
for number in range(100_000):
    wire.offer("b", f"k{number}", bytes(1 << 20), timeout=None)
"""
SLOW = """
import signal, stagewire, time
signal.signal(signal.SIGTERM, lambda *_: exit())
wire = stagewire.connect()
while True:
    wire.take("a", timeout=None)
    time.sleep(0.2)
"""


def rendered(system):
    values = [f"--set=monitoring.{name}=true" for name in ("podMonitor", "alerts", "dashboard")]
    return {
        (d["kind"], name_of(d)): d
        for d in yaml.safe_load_all(system.helm("template", "stagewire", CHART, *values))
    }


def queries(system):
    chart = rendered(system)
    dashboard = json.loads(chart["ConfigMap", "stagewire-dashboard"]["data"]["stagewire.json"])
    (alerts,) = chart["PrometheusRule", "stagewire"]["spec"]["groups"]
    return [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]], alerts


def test_a_slow_stage_is_named_by_status_trace_metrics_and_conditions(kubectl, system):
    stages = [
        stage("a", template=template(SOURCE)),
        stage("b", template=template(SLOW)),
        stage("c"),
    ]
    kubectl.apply(manifest(stages, [edge(), edge("a", "c", ttl="20s")], drainTimeout="1s"))
    kubectl("wait", "--for=condition=Ready", "stagepipeline/p", "--timeout=120s")
    a, b, _ = kubectl.pods()
    eventually(lambda: "delivered it" in kubectl.plugin("trace", "p", "k0").stdout)

    view = json.loads(kubectl.plugin("status", "p", "--output=json").stdout)
    assert (view["bottleneck"]["stage"], view["edges"][0]["poolUse"] > 0.7) == ("b", True)
    assert view["edges"][0]["bytesPerSecond"] > 0
    assert re.search(
        r"a 1/1 +─┬─▶ b .*MB/s.*Bottleneck: b", kubectl.plugin("status", "p").stdout, re.S
    )
    assert "s0 -->" in kubectl.plugin("status", "p", "-o", "mermaid").stdout
    assert "not found" in kubectl.plugin("status", "absent").stderr

    assert (
        f"a -> b: {name_of(a)} delivered it (1.0 MB) to {name_of(b)}"
        in kubectl.plugin("trace", "p", "k0").stdout
    )
    assert kubectl.plugin("trace", "p", "unheard of").returncode == 1
    eventually(lambda: kubectl.degraded().startswith("PoolPressure: edge a -> b"))
    assert "spec.edges[0].inFlight" in kubectl.degraded()
    measured = kubectl.plugin("measure", "p", name_of(a), "c", "--seconds=1")
    assert "Gbit/s" in measured.stdout, measured.stderr
    assert "no running pod" in kubectl.plugin("measure", "p", "a", "z").stderr
    kubectl.run(a, "wire.put('c', 'stuck', 1)")
    assert "holds it" in kubectl.plugin("trace", "p", "stuck").stdout
    eventually(lambda: "raise spec.edges[1].ttl" in kubectl.degraded())
    assert "it expired at" in kubectl.plugin("trace", "p", "stuck").stdout

    proxy = "/api/v1/namespaces/{}/pods/{}/proxy/metrics".format
    scraped = kubectl("get", "--raw", proxy(kubectl.namespace, f"{name_of(a)}:20002"))
    scraped += system("get", "--raw", proxy(system.namespace, f"{system.leader()}:8080"))
    panels, alerts = queries(system)
    used = set(
        re.findall(r"stagewire_\w+", " ".join([*panels, *(r["expr"] for r in alerts["rules"])]))
    )
    assert used <= set(re.findall(r"^stagewire_\w+", scraped, re.M))

    for monitor, pod in (("stagewire", system.operators()[0]), ("stagewire-agents", a)):
        (endpoint,) = rendered(system)["PodMonitor", monitor]["spec"]["podMetricsEndpoints"]
        containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
        assert endpoint["port"] in [port["name"] for c in containers for port in c.get("ports", ())]


def test_prometheus_accepts_every_query_and_fires_the_alerts(system, tmp_path):
    tools.install_promtool()
    panels, alerts = queries(system)
    records = [
        {"record": "panel", "expr": expr.replace("$__rate_interval", "1m")} for expr in panels
    ]
    (tmp_path / "rules.yaml").write_text(
        yaml.dump({"groups": [alerts, {"name": "panels", "rules": records}]})
    )

    edge_labels = '{namespace="n",pipeline="p",sender="a",receiver="b"}'
    counters = "expired_payloads", "refused_puts", "corrupted_payloads"

    def case(ready, step, firing):
        series = {f"stagewire_{name}_total{edge_labels}": f"0+{step}x30" for name in counters}
        stage = 'namespace="n",pipeline="p",stage="b"'
        for name, per_minute in {
            "requests_total": 10,
            "request_errors_total": step,
            "request_retries_total": step,
            "handler_seconds_sum": 1,
            "queue_seconds_count": 10,
            "queue_seconds_sum": 1 + 20 * step,
        }.items():
            series[f"stagewire_{name}{{{stage}}}"] = f"0+{per_minute}x30"
        for outcome, per_minute in (("answered", 10), ("timeout", step)):
            series[f'stagewire_calls_total{{{stage},outcome="{outcome}"}}'] = f"0+{per_minute}x30"
        series['stagewire_pipeline_condition{condition="Ready"}'] = f"{ready}+0x30"
        series['stagewire_pipeline_condition{condition="Degraded"}'] = f"{1 - ready}+0x30"
        series["stagewire_operator_leader"] = f"{ready}+0x30"
        count = 'count(ALERTS{alertstate="firing"}) or vector(0)'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": count,
                    "eval_time": "20m",
                    "exp_samples": [{"labels": "{}", "value": firing}],
                }
            ],
        }

    tests = {
        "rule_files": ["rules.yaml"],
        "tests": [case(1, 0, 0), case(0, 1, len(alerts["rules"]))],
    }
    (tmp_path / "tests.yaml").write_text(yaml.dump(tests))
    done = subprocess.run(
        ["promtool", "test", "rules", "tests.yaml"], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
