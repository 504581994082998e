"""The examples that serve HTTP, under `stagewire run`."""

import base64
import contextlib
import functools
import io
import itertools
import json
import subprocess
import sys
import threading
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dev import ROOT
from dev.rig import wait_until
from tests.examples import QUERIES, check_hits, reference_hits

# The whole of diffusers' pipeline in one process, with the same three parts.
WHOLE_PIPELINE = """
import sys, torch, model
pipeline, (tokenizer, encoder) = model.load_denoiser(), model.load_text_encoder()
pipeline.vae = model.load_decoder()
embeddings = encoder(**tokenizer("a cat", return_tensors="pt")).last_hidden_state
seeded = torch.Generator().manual_seed(7)
made = pipeline(prompt_embeds=embeddings, num_inference_steps=9, guidance_scale=1, generator=seeded)
made.images[0].save(sys.stdout.buffer, "PNG")
"""


@contextlib.contextmanager
def serving(example, fronts=1):
    """Yields the URL of each replica of its front."""
    argv = [Path(sys.executable).with_name("stagewire"), "run", "pipeline.yaml"]
    folder = ROOT / "examples" / example
    with subprocess.Popen(argv, cwd=folder, stdout=subprocess.PIPE, text=True) as run:
        printer = threading.Thread(target=lambda: print(*run.stdout))
        try:
            urls = (line.split()[5] for line in run.stdout if "Uvicorn running" in line)
            urls = list(itertools.islice(urls, fronts))
            printer.start()
            yield urls
        finally:
            run.terminate()
            if printer.ident:
                printer.join()


def call(url, method="GET", body=None):
    data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(urllib.request.Request(url, data, headers, method=method), timeout=120)


def events_of(response):
    for line in response:
        if line.startswith(b"event: "):
            yield line.split()[1].decode(), json.loads(next(response).removeprefix(b"data: "))


@pytest.mark.timeout(600)
def test_the_image_service():
    folder = ROOT / "examples/images"
    expected = subprocess.check_output([sys.executable, "-c", WHOLE_PIPELINE], cwd=folder)
    with serving("images", fronts=2) as (first, second):
        with call(f"{first}/jobs/long", "POST", {"prompt": "a dog", "steps": 500}) as response:
            events = events_of(response)
            assert next(events)[0] == "progress"
            assert call(f"{second}/jobs/long", "DELETE").status == 204
            *_, (kind, data) = events
            assert (kind, data["status"]) == ("error", 409)

        job = {"prompt": "a cat", "steps": 9, "seed": 7}
        *progress, (kind, data) = events_of(call(f"{second}/jobs/7", "POST", job))
        assert (progress[-1], kind) == (("progress", {"step": 9, "of": 9}), "image")
        ours, theirs = (Image.open(io.BytesIO(png)) for png in (base64.b64decode(data), expected))
        assert np.abs(np.array(ours, int) - np.array(theirs, int)).max() <= 1 < np.std(ours)

        with pytest.raises(urllib.error.HTTPError) as refused:
            call(f"{first}/jobs/8", "POST", {"prompt": "a" * 100})
        assert (refused.value.status, json.load(refused.value)["detail"]["limit"]) == (400, 77)


@pytest.mark.timeout(600)
def test_retrieval():
    assert (
        "Jupiter" in reference_hits(QUERIES[0], (0, 1, 2))[0]
    )  # first, as it downloads the models
    with serving("retrieval") as (url,):

        def complete_answer(query):
            with contextlib.suppress(urllib.error.HTTPError):  # while the models load
                answer = json.load(call(f"{url}/search?q={urllib.parse.quote(query)}"))
                check_hits(query, answer)
                return answer["indexes"] == ["v1"] * 3

        for query in QUERIES:
            wait_until(functools.partial(complete_answer, query), "every shard", 300)
