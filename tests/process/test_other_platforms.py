"""`stagewire check` and `kubectl stagewire` on macOS and Windows, as far as Linux can show."""

import json
import os
import subprocess
import sys

import msgspec
import pytest

from dev import ROOT
from tests.specs import manifest
from tests.unit.planning import settled

CLI, PLUGIN = "stagewire_operator.cli:main", "stagewire_operator.plugin:main"
# It has one pipeline, and the user may ask only the agent of stage a.
KUBECTL = """
import http.server, json, os, socketserver, sys
FIGURES = '{"_": "Figures", "outbound": {"b": {"budget": 9, "backlog": 4321}}, "inbound": {},'
FIGURES += '"draining": false}'
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200 if "/p-a-" in self.path else 403)
        self.end_headers()
        self.wfile.write(FIGURES.encode())
match sys.argv[1:]:
    case ["proxy", option]:
        server = socketserver.UnixStreamServer(option.removeprefix("--unix-socket="), Handler)
        print("Starting to serve", flush=True)
        server.serve_forever()
    case ["get", *_, "--raw", path]:
        print(FIGURES) if "/p-a-" in path else sys.exit("Error from server (Forbidden): no")
    case ["get", "stagepipelines.stagewire.dev/p", _]:
        print(os.environ["PIPELINE"])
    case ["patch", *_, option]:
        open(os.environ["PATCHED"], "w").write(open(option.partition("=")[2]).read())
"""

on_both = pytest.mark.parametrize("platform", ["darwin", "win32"])


def run(platform, *argv, **options):
    argv = [sys.executable, ROOT / "tests/platforms.py", platform, *argv]
    done = subprocess.run(argv, capture_output=True, cwd=ROOT, **options)
    return done.returncode, (done.stdout + done.stderr).decode()


@on_both
@pytest.mark.parametrize("example", ["chat/pipeline", "vllm/nvidia", "omni/ascend"])
def test_check_prints_what_it_does_on_linux(platform, example):
    path = ROOT / f"examples/{example}.yaml"
    on_linux = [sys.executable, "-c", "from stagewire_operator.cli import main; main()"]
    expected = subprocess.check_output([*on_linux, "check", path], text=True)
    as_powershell_saves_it = path.read_text().replace("\n", "\r\n").encode("utf-16")
    assert run(platform, CLI, "check", "-", input=as_powershell_saves_it) == (0, expected)


@on_both
def test_the_plugin_draws_a_pipeline_and_edits_it(platform, tmp_path):
    (kubectl := tmp_path / "kubectl").write_text(f"#!{sys.executable}{KUBECTL}")
    kubectl.chmod(0o755)
    status = msgspec.to_builtins(settled(manifest()).status())
    pipeline = manifest() | {"metadata": {"name": "p", "namespace": "n"}, "status": status}
    env = {"PATH": tmp_path, "PIPELINE": json.dumps(pipeline), "PATCHED": tmp_path / "patch"}
    code, said = run(platform, PLUGIN, "status", "p", env=os.environ | env)
    assert code == 0, said
    assert "───▶ b" in said
    assert "4321" in said
    assert said.count("you may not get pods/proxy") == 1
    assert run(platform, PLUGIN, "rollout", "pause", "p", env=os.environ | env)[0] == 0
    assert json.loads(env["PATCHED"].read_text()) == {"spec": {"rollout": {"paused": True}}}


@on_both
@pytest.mark.parametrize(
    "argv",
    [(CLI, "run", "examples/chat/pipeline.yaml"), (CLI, "doctor"), ("stagewire:connect",)],
    ids=["run", "doctor", "connect"],
)
def test_the_rest_says_that_it_needs_linux(platform, argv):
    code, said = run(platform, *argv)
    assert code == 1
    assert "needs Linux" in said.splitlines()[-1]


def test_the_demo_can_be_imported_on_a_mac_for_its_docker():
    assert run("darwin", "dev.demo:__dir__") == (0, "")


@on_both
def test_the_simulation_refuses_what_needs_linux(platform):
    for module in ("stagewire.pool.fences", "stagewire_operator.control.hub"):
        code, said = run(platform, f"{module}:__dir__")
        assert code == 1
        assert "this platform" in said or "LoadLibrary" in said


@on_both
def test_mypy_finds_no_name_that_the_platform_lacks_on_any_path(platform, tmp_path):
    listing = (
        "import sys, stagewire_operator.cli, stagewire_operator.plugin\n"
        "print(*(m.__file__ for n, m in sys.modules.items() if n.startswith('stagewire')))"
    )
    files = subprocess.check_output([sys.executable, "-c", listing], text=True).split()
    (config := tmp_path / "mypy.ini").write_text(
        "[mypy]\nexplicit_package_bases = True\nmypy_path = agent:operator\n"
        "[mypy-stagewire.*,stagewire_operator.*]\nfollow_imports = skip\n"
    )
    mypy = [sys.executable, "-m", "mypy", f"--config-file={config}", f"--cache-dir={tmp_path}"]
    done = subprocess.run([*mypy, f"--platform={platform}", *files], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()
