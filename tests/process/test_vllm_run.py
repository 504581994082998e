"""What `stagewire run` and the router say of servers that are started wrongly."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.specs import vllm

# Not vLLM: it only answers, and perhaps reports its load as the connector does.
SERVER = """
import http.server, os, stagewire
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response({status})
        self.end_headers()
wire = stagewire.connect()
{reports} and wire.report_load()
address = "127.0.0.1", int(os.environ["STAGEWIRE_PORT_HTTP"])
http.server.ThreadingHTTPServer(address, Handler).serve_forever()
"""


@pytest.mark.parametrize(
    ("status", "reports", "said"),
    [
        (200, True, "p: ready at http://127.0.0.1:8000/v1"),
        (200, False, "stage prefill: it serves without Stagewire's connector"),
        (401, True, "wants an API key that the router lacks"),
    ],
)
def test_it_is_ready_only_with_the_connector_and_the_key(own_network, status, reports, said):
    command = [sys.executable, "-c", SERVER.format(status=status, reports=reports)]
    server = {"template": {"spec": {"containers": [{"name": "main", "command": command}]}}}
    document = vllm(server, server, args=["--max-model-len=8"])
    argv = [Path(sys.executable).with_name("stagewire"), "run", "-"]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    env = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
    with subprocess.Popen(argv, env=env, text=True, **streams) as process:
        try:
            with process.stdin:
                json.dump(document, process.stdin)
            first = next(line for line in process.stdout if said in line or "ready at" in line)
            assert said in first
        finally:
            process.terminate()
            process.stdout.read()
