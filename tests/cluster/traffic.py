"""A calling stage with workers in a row behind it, and a pod that sends it requests without pause.

Each worker adds its mark to the answer. The programs use only names that every release documents.
"""

import itertools

from dev import images
from tests.cluster.helpers import edge, eventually, stage, template
from tests.specs import manifest

FRONT = """
import http.server, os, signal, stagewire
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
caller, filler = stagewire.Caller(), bytes(range(256)) * 400
class Front(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        try:
            result = caller.submit({"marks": [], "filler": filler}, timeout=30).result().value
            answer = "+".join(result["marks"]) if result["filler"] == filler else "wrong bytes"
        except stagewire.StagewireError as error:
            answer = repr(error)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer.encode())
    def log_message(self, *_): pass
http.server.ThreadingHTTPServer(("", 8000), Front).serve_forever()
"""
WORKER = """
import os, stagewire, time
def handle(request):
    time.sleep(0.02)
    return {**request.payload, "marks": [*request.payload["marks"], os.environ["MARK"]]}
stagewire.Stage(handle).run()
"""
LOAD = """
import os, threading, time, urllib.request
def ask():
    for _ in range(6000):
        try:
            answer = urllib.request.urlopen("http://p-front:8000", timeout=40).read().decode()
        except OSError as error:
            answer = repr(error)
        os.write(1, f"{answer}\\n".encode())
        time.sleep(0.15)
for _ in range(4):
    threading.Thread(target=ask).start()
"""


def row(marks, image=images.STAGEWIRE.tag, worker=WORKER, replicas=1, **spec):
    """The workers are w1, w2 and so on, one for each mark."""
    probe = {"tcpSocket": {"port": "http"}, "periodSeconds": 1}
    front = template(FRONT, image=image, readinessProbe=probe)
    stages = [stage("front", template=front, ports=[{"name": "http", "port": 8000}])]
    for number, mark in enumerate(marks, start=1):
        program = template(worker, image=image, env=[{"name": "MARK", "value": mark}])
        stages.append(stage(f"w{number}", template=program, replicas=replicas))
    names = [each["name"] for each in stages]
    return manifest(stages, [edge(*p) for p in itertools.pairwise([*names, "front"])], **spec)


class Traffic:
    def __init__(self, kubectl, expected, fit=lambda pod: pod):
        """Returns once the answer `expected` has come. What came before it does not count."""
        self._kubectl, self._first = kubectl, 0
        load = fit(template(LOAD))
        kubectl.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "load"}, **load})
        kubectl("wait", "--for=condition=Ready", "pod/load", "--timeout=120s")
        eventually(lambda: expected in self.answers()[-1:] and len(self.answers()) > 20)
        self._first = len(self.answers())

    def answers(self):
        return self._kubectl("logs", "load").splitlines()[self._first :]

    def goes_on_with(self, expected):
        """Wait for more answers, all of which must be `expected`."""
        count = len(self.answers())
        eventually(lambda: len(self.answers()) > count + 20, "more answers")
        assert set(self.answers()[count:]) == {expected}
