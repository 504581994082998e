import json
import os
import subprocess
import sys

import pytest

from stagewire.omni.inject import inject
from stagewire_operator.api.manifest import read_pipelines
from stagewire_operator.api.template import Template
from stagewire_operator.local.command import resolve
from tests.unit.planning import pod_of, settled


@pytest.fixture(scope="session")
def injected(tmp_path_factory):
    inject(folder := tmp_path_factory.mktemp("plugin"))
    return folder


@pytest.fixture
def serve_arguments(tmp_path, injected):
    """Runs a pod's command, with programs that print what `vllm serve` would be given."""
    printing = "import sys; print(*sys.argv[{}:], sep='\\n')"
    programs = {
        **dict.fromkeys(["bin/vllm", "bin/vllm-omni"], f"#!{sys.executable}\n{printing.format(2)}"),
        "vllm/entrypoints/openai/api_server.py": printing.format(1),
        "bin/start.sh": '#!/bin/sh\nexec vllm serve "$@"',
        "bin/own-port.sh": '#!/bin/sh\nexec vllm serve "$@" --port 8091',
        "bin/opaque.sh": "#!/bin/sh\nexec vllm serve org/m --own",
    }
    for name, script in programs.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)

    def run(document, stage, host="10.0.0.1"):
        read_pipelines(json.dumps(document).encode())
        site = settled(document)
        main = pod_of(site, site.live(stage)[0].plan)["spec"]["containers"][0]
        given = [each for each in main["env"] if each["name"] != "STAGEWIRE_HOST"]
        main["env"] = [{"name": "STAGEWIRE_HOST", "value": host}, *given]
        argv, env = resolve(Template.read({"spec": {"containers": [main]}}).spec.containers[0], {})
        env |= {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PYTHONPATH": str(injected)}
        return subprocess.check_output(argv, env=env, text=True, cwd=tmp_path).splitlines()

    return run
