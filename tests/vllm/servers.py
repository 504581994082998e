"""`stagewire run` with real vLLM, and a client for its servers."""

import contextlib
import json
import os
import re
import subprocess
import urllib.request

import psutil
from prometheus_client.parser import text_string_to_metric_families

import stagewire
from dev.rig import wait_until

KEY = "it's a key"


class Server:
    def __init__(self, port, model):
        self.url, self.model = f"http://127.0.0.1:{port}", model

    def open(self, path, body=None, key=KEY):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        data = body and json.dumps({"model": self.model, **body}).encode()
        return urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers))

    def post(self, path, **body):
        with self.open(path, {"temperature": 0, **body}) as response:
            return json.load(response)

    def complete(self, prompt, **body):
        """The first choice's tokens, and their logprobs."""
        body = {"prompt": prompt, "max_tokens": 8, "logprobs": 0, "ignore_eos": True} | body
        logprobs = self.post("/v1/completions", **body)["choices"][0]["logprobs"]
        return logprobs["tokens"], logprobs["token_logprobs"]

    def prefill(self, prompt):
        """As llm-d's sidecar asks."""
        params = dict.fromkeys(
            ["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]
        )
        params |= {"do_remote_decode": True, "do_remote_prefill": False}
        reply = self.post("/v1/completions", prompt=prompt, max_tokens=1, kv_transfer_params=params)
        return reply["kv_transfer_params"]

    def metric(self, name, **labels):
        with self.open("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def prompt_tokens(self):
        """How many it has computed, and how many it has received."""
        sources = "local_compute", "external_kv_transfer"
        return [self.metric("vllm:prompt_tokens_by_source_total", source=each) for each in sources]


class Run:
    def __init__(self, process, log, model):
        self.process, self._log, self._model = process, log, model

    @property
    def log(self):
        return self._log.read_text()

    def server(self, stage):
        return Server(int(re.search(rf"{stage}-0: pool.* http (\d+)", self.log)[1]), self._model)

    def processes(self, stage):
        found = psutil.Process(self.process.pid).children(recursive=True)
        return [each for each in found if each.environ().get("STAGEWIRE_STAGE") == stage]

    def wire(self, stage):
        return stagewire.connect(socket=self.processes(stage)[0].environ()["STAGEWIRE_SOCKET"])


@contextlib.contextmanager
def running(document, folder):
    """Until it has said that it is ready. vLLM's environment is given no path to Stagewire."""
    (manifest := folder / "pipeline.json").write_text(json.dumps(document))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with (log := folder / "log").open("w") as output:
        argv = [os.environ["STAGEWIRE"], "run", manifest]
        process = subprocess.Popen(
            argv, env=env | {"VLLM_API_KEY": KEY}, stdout=output, stderr=output
        )
    try:
        run = Run(process, log, document["spec"]["vllm"]["model"])
        wait_until(lambda: re.search(r": ready at |exited with|\nError:", run.log), "vLLM", 600, 1)
        assert ": ready at http://127.0.0.1:8000/v1" in run.log
        yield run
    finally:
        process.terminate()
        process.wait()
        print(log.read_text()[-20_000:])
