"""What platform teams expect: injectors, labels, roles, kustomize, zones and late CRDs."""

import base64
import shutil
import subprocess
import uuid

import pytest
import yaml

from dev import ROOT
from tests.cluster.helpers import OPERATORS, Refused, edge, eventually, on_node, stage, template
from tests.cluster.policies import on_pods, thing
from tests.cluster.test_lifecycle import started, transfer
from tests.specs import manifest

# As Istio's classic injector does, it sends every HTTP probe to a proxy that starts only later.
INJECTOR = """
import base64, http.server, json, os, signal, ssl
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
class Injector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        spec = request["object"]["spec"]
        for container in spec["containers"] + spec.get("initContainers", []):
            for probe in (container[name] for name in container if name.endswith("Probe")):
                if "exec" not in probe:
                    probe.pop("tcpSocket", None)
                    probe["httpGet"] = {"port": 15020}
        same = {key: spec["containers"][0][key] for key in ("image", "command", "securityContext")}
        spec["containers"].insert(0, {"name": "proxy", **same})
        patch = json.dumps([{"op": "replace", "path": "/spec", "value": spec}]).encode()
        review["response"] = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch",
                              "patch": base64.b64encode(patch).decode()}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body := json.dumps(review).encode()))
        self.end_headers()
        self.wfile.write(body)
open("/tmp/pem", "w").write(os.environ["PEM"])
(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("/tmp/pem")
server = http.server.ThreadingHTTPServer(("", 8443), Injector)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""


@pytest.fixture
def injector(kubectl, tmp_path):
    name, (namespace, rules) = kubectl.namespace, on_pods(kubectl)
    request = f"""openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=x
        -addext subjectAltName=DNS:injector.{name}.svc -keyout key -out crt"""
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    key, certificate = ((tmp_path / each).read_text() for each in ("key", "crt"))
    probe = {"tcpSocket": {"port": 8443}, "periodSeconds": 1}
    pod = template(
        INJECTOR,
        on_node(kubectl.nodes()[0]),
        env=[{"name": "PEM", "value": key + certificate}],
        readinessProbe=probe,
    )
    kubectl.apply(
        thing("Pod", "", **pod) | {"metadata": {"name": "injector", "labels": {"a": "b"}}}
    )
    kubectl("expose", "pod/injector", "--port=443", "--target-port=8443")
    kubectl("wait", "--for=condition=Ready", "pod/injector")
    client = {
        "service": {"namespace": name, "name": "injector"},
        "caBundle": base64.b64encode(certificate.encode()).decode(),
    }
    hook = {"name": "injector.test.stagewire.dev", "clientConfig": client, "rules": rules}
    hook |= {
        "namespaceSelector": namespace,
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    version = "admissionregistration.k8s.io/v1"
    kubectl.apply(thing("MutatingWebhookConfiguration", name, version, webhooks=[hook]))

    def injects():
        try:
            return "proxy" in kubectl.apply(thing("Pod", "x", **pod), "--dry-run=server", "-ojson")
        except Refused:
            return False

    eventually(injects)
    yield
    kubectl("delete", "mutatingwebhookconfiguration", name)


def test_a_mesh_is_injected_and_labels_and_a_services_type_change_with_no_new_pod(
    kubectl, injector
):
    def apply(common, **service):
        served = stage("b", ports=[{"name": "http", "port": 80}], service=service)
        started(kubectl, [stage("a"), served], commonMetadata=common, networkPolicy=True)

    def labelled(selector):
        kinds = "pods,pipelinestages,services,pdb,networkpolicies,secrets,controllerrevisions"
        return {each["kind"] for each in kubectl.get(kinds, "--selector", selector)["items"]}

    apply({"labels": {"team": "x"}}, type="NodePort", annotations={"lb": "inside"})
    uids, service = kubectl.uids(), kubectl.get("service", "p-b")
    assert [pod["spec"]["containers"][0]["name"] for pod in kubectl.pods()] == ["proxy"] * 2
    assert transfer(kubectl)
    assert (len(labelled("team=x")), labelled("stagewire.dev/pipeline,!team")) == (7, set())
    assert (service["spec"]["type"], service["metadata"]["annotations"]["lb"]) == (
        "NodePort",
        "inside",
    )

    apply({"labels": {"cost": "y"}})
    service = kubectl.get("service", "p-b")
    assert (labelled("team"), len(labelled("cost=y"))) == ({"Secret", "ControllerRevision"}, 6)
    assert (service["spec"]["type"], "lb" in service["metadata"]["annotations"]) == (
        "ClusterIP",
        False,
    )
    assert kubectl.uids() == uids


def test_a_pipeline_can_be_deleted_and_leave_its_objects(kubectl):
    odd = {"y": "n", "text": "<é & \U0001f600\u2028>"}
    kubectl.apply(manifest([stage("a", replicas=0)], [], commonMetadata={"annotations": odd}))
    (revision,) = eventually(lambda: kubectl.get("controllerrevisions")["items"])
    assert revision["data"]["pipeline"]["spec"]["commonMetadata"]["annotations"] == odd
    kubectl("delete", "stagepipeline", "p", "--cascade=orphan", "--timeout=60s")
    (revision,) = kubectl.get("controllerrevisions")["items"]
    assert "ownerReferences" not in revision["metadata"]


@pytest.mark.parametrize(("role", "may_edit"), [("view", False), ("edit", True), ("admin", True)])
def test_the_clusters_own_roles_cover_pipelines(kubectl, role, may_edit):
    def can(*deed):
        try:
            return kubectl("auth", "can-i", "--as=someone", *deed) == "yes\n"
        except Refused:
            return False

    kubectl("create", "rolebinding", "someone", f"--clusterrole={role}", "--user=someone")
    eventually(lambda: can("list", "stagepipelines"))
    assert can("create", "stagepipelines") == may_edit
    assert can("patch", "pipelinestages", "--subresource=scale") == may_edit
    assert not can("patch", "stagepipelines", "--subresource=status")


def test_kustomize_rewrites_generated_names_and_merges_stages_by_name(system, tmp_path):
    shutil.copytree(ROOT / "integrations/kustomize", tmp_path / "stagewire")
    reading = template(envFrom=[{"configMapRef": {"name": "settings"}}], image="app")
    edges = [edge("a", "b"), edge("a", "c")]
    pipeline = manifest([stage("a", template=reading), stage("b"), stage("c")], edges)
    main = {"spec": {"containers": [{"name": "main", "args": ["-v"]}]}}
    patch = manifest([{"name": "a", "replicas": 3, "template": main}], [edge("a", "c", inFlight=9)])
    config = {"kind": "Deployment", "apiVersion": "apps/v1", "metadata": {"name": "other"}}
    other = config | {"spec": {"template": {"spec": {"containers": [{"name": n} for n in "xy"]}}}}
    one = config | {"spec": {"template": {"spec": {"containers": [{"name": "x", "image": "z"}]}}}}
    (tmp_path / "all.yaml").write_text(yaml.safe_dump_all([pipeline, other]))
    kustomization = {
        "resources": ["all.yaml"],
        "components": ["stagewire"],
        "configMapGenerator": [{"name": "settings", "literals": ["A=1"]}],
        "images": [{"name": "app", "newTag": "2"}],
        "patches": [{"patch": yaml.safe_dump(each)} for each in (patch, one)],
    }
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    built = {each["kind"]: each for each in yaml.safe_load_all(system("kustomize", tmp_path))}
    spec = built["StagePipeline"]["spec"]
    (container,) = spec["stages"][0]["template"]["spec"]["containers"]
    assert [(s["name"], s.get("replicas")) for s in spec["stages"]] == [
        ("a", 3),
        ("b", None),
        ("c", None),
    ]
    assert {each["to"]: each.get("inFlight") for each in spec["edges"]} == {"b": None, "c": 9}
    assert container["envFrom"][0]["configMapRef"]["name"] == built["ConfigMap"]["metadata"]["name"]
    assert (container["image"], container["args"]) == ("app:2", ["-v"])
    assert len(built["Deployment"]["spec"]["template"]["spec"]["containers"]) == 2


TAKER = """
import stagewire, time
stagewire.Stage(lambda request: time.sleep(0.02)).run()
"""
OFFERS = """
import time
for number in range(150):
    wire.offer("b", str(number), bytes(10_000))
    time.sleep(0.035)
while (sent := wire.figures().outbound["b"]).backlog:
    time.sleep(0.1)
print(sent.cross_zone_bytes / sent.delivered_bytes)
"""


def test_offers_stay_in_their_zone_until_it_is_empty_and_colocated_pods_share_one(kubectl):
    nodes, label = kubectl.nodes()[:2], "example.com/zone"
    for node in nodes:
        kubectl("label", "--overwrite", "node", node, f"{label}={node}")
    selector = {"matchLabels": {"stagewire.dev/stage": "b"}}
    spread = {"maxSkew": 1, "topologyKey": label, "labelSelector": selector}
    pod = {"topologySpreadConstraints": [spread | {"whenUnsatisfiable": "DoNotSchedule"}]}
    stages = [
        stage("a", template=template(pod=on_node(nodes[0]))),
        stage("b", replicas=2, template=template(TAKER, pod)),
        stage("c", podsPerReplica=2, colocate={"within": "Zone", "required": True}),
    ]
    edges = [edge(), edge("c", "a", colocate={"within": "Node", "required": False})]
    kubectl.apply(manifest(stages, edges, topology={"zone": label}))
    kubectl.wait_settled()
    (sender,) = kubectl.pods("a")
    assert len({each["spec"]["nodeName"] for each in kubectl.pods("c")}) == 1

    def knows_zones():
        """The operator keeps nodes' labels for a minute, and here has no periodic pass."""
        kubectl("annotate", "--overwrite", "spl/p", f"test/pass={uuid.uuid4()}")
        return '"location":[0,' not in kubectl.run(
            sender, "print(open('/run/stagewire/assignment.json').read())"
        )

    eventually(knows_zones)
    assert float(kubectl.run(sender, f"exec({OFFERS!r})")) <= 0.1
    kubectl("cordon", nodes[0])
    try:
        (near,) = (each for each in kubectl.pods("b") if each["spec"]["nodeName"] == nodes[0])
        kubectl("delete", "pod", near["metadata"]["name"])
        assert float(kubectl.run(sender, f"exec({OFFERS!r})")) >= 0.5
    finally:
        kubectl("uncordon", nodes[0])
    eventually(
        lambda: "M, or 5" in kubectl.get("spl", "p")["status"]["edges"][0].get("crossZone", "")
    )


def test_an_operator_that_starts_before_its_crds_waits_for_them(kubectl, system):
    def is_waiting():
        return "waiting for the CRDs" in system("logs", f"--selector={OPERATORS}")

    try:
        system("delete", "--filename", ROOT / "crds")
        system("delete", "pods", f"--selector={OPERATORS}")
        system("rollout", "status", "deployment/stagewire")
        eventually(is_waiting)
    finally:
        system.install_chart()
        system("wait", "--for=condition=Established", "--filename", ROOT / "crds")
    started(kubectl, [stage("a", replicas=0), stage("b", replicas=0)])
