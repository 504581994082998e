"""The snippets of the README and the docs run, or are valid, as they stand."""

import asyncio
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import click
import pytest
import torch
import yaml

import stagewire
from dev import ROOT
from dev.rig import Rig
from stagewire_operator import cli, plugin
from stagewire_operator.api.parse import parse_pipeline
from tests.docs import PAGES, README, TUTORIAL, files_in, snippets
from tests.specs import TEMPLATE, manifest, stage

NAMES = "prefill", "decode", "talker", "thinker"


def each(language):
    """But for the scripts that `follow` runs."""
    found = [(page, text) for page in PAGES for text in snippets(page, language)]
    scripts = [*files_in(README).values(), *files_in(TUTORIAL).values()]
    found = [(page, text) for page, text in found if language != "python" or text not in scripts]
    return pytest.mark.parametrize(("page", "text"), found, ids=[page.stem for page, _ in found])


def follow(page, folder):
    """Save its files, and run its commands for this machine."""
    for name, text in files_in(page).items():
        (folder / name).write_text(text)
    (commands,) = (text for text in snippets(page, "sh") if "stagewire run" in text)
    script = f"PATH={Path(sys.executable).parent}:$PATH\n{commands.replace('pip install .', '')}"
    return subprocess.check_output(["sh", "-ec", script], cwd=folder, text=True)


def test_the_readme(tmp_path):
    assert "30000000 bytes up to position 17" in follow(README, tmp_path)


def test_the_tutorial(tmp_path):
    said = follow(TUTORIAL, tmp_path)
    assert re.findall(r"batch-(\d): (\d+) bytes", said) == [
        (str(n), f"{n + 1}000000") for n in range(3)
    ]


@each("yaml")
def test_manifests_and_their_parts_are_valid(page, text):
    alternatives = text.splitlines() if text.count("rollout:") > 1 else [text]
    for part in alternatives:
        part = yaml.safe_load(part.replace("...}", f"{TEMPLATE}}}"))
        if "connectors" in part:
            assert part["connectors"]["transfer"]["name"] == "StagewireConnector"
        elif "kind: Deployment" in text:
            pipeline = yaml.safe_load(snippets(page, "yaml")[1])
            for made in pipeline["spec"]["stages"]:
                assert made["template"]["spec"] == part["spec"]["template"]["spec"]
        else:
            assert parse_pipeline(_completed(part)).template_faults == {}


def _completed(part):
    if isinstance(part, list):
        part = {"edges": part} if "from" in part[0] else {"stages": [stage("s") | s for s in part]}
    part = {"stages": [stage("a", **part)]} if "autoscale" in part else part
    ends = {edge[end] for edge in part.get("edges", ()) for end in ("from", "to")}
    whole = manifest([stage(name) for name in ends or "a"], [])
    return part if "kind" in part else whole | {"spec": whole["spec"] | part.get("spec", part)}


@each("sh")
def test_commands_have_the_options_and_files_that_they_name(page, text):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in text.replace("\\\n", " ").splitlines():
        words = [
            word for word in shlex.split(line, comments=True) if not re.match(r"[A-Z]+=", word)
        ]
        match words:
            case ["make", target, *_]:
                assert target in targets
            case ["stagewire", verb, *rest] | ["kubectl", "stagewire", verb, *rest]:
                command = (cli.main if words[0] == "stagewire" else plugin.main).commands[verb]
                if isinstance(command, click.Group):
                    command = command.commands[rest.pop(0)]
                command.make_parser(click.Context(command)).parse_args(rest)
        for path in (word for word in words if word.startswith(("examples/", "charts/"))):
            assert (ROOT / path).exists()


@pytest.fixture(scope="module")
def pods():
    """Each of which can send to any."""
    edges = [{"from": x, "to": y, "payloadSize": "64Ki"} for x in NAMES for y in NAMES]
    rig = Rig(edges)
    try:
        found = {name: rig.add(name) for name in NAMES}
        rig.wait_connected()
        yield found
    finally:
        rig.close()


@each("python")
def test_python(page, text, pods, make_rig, monkeypatch):
    if page.stem == "examples":  # these run in the tests of the examples
        sources = "".join(path.read_text() for path in ROOT.glob("examples/*/*.py"))
        assert [line for line in text.splitlines() if line.strip() not in sources] == []
    elif "import testing" in text or "To, testing" in text:
        subprocess.run([sys.executable, "-c", text], check=True)
    elif "Stage(" in text:
        _serve_and_call(text, make_rig, monkeypatch)
    else:
        _run_among_peers(text, pods, monkeypatch)


def _run_among_peers(text, pods, monkeypatch):
    """In one pod, with what it would wait for already sent."""
    pod = pods["decode"]
    monkeypatch.setenv("STAGEWIRE_SOCKET", str(pod.socket))
    pods["prefill"].wire.put("decode", "req-1", {"kv": torch.ones(3)})
    for name, key in (("thinker", "req-1"), ("talker", "reply-1")):
        if f'read_stream("{name}"' in text:
            with pods[name].wire.open_stream("decode", key) as stream:
                stream.send(1)
    names = dict.fromkeys(("kv", "value", "chunk", "batch"), torch.ones(3))
    names |= {"stagewire": stagewire, "wire": pod.wire}
    if not torch.cuda.is_available():
        text = text.replace('"cuda"', '"meta"')
    text = text.replace("shape=4", "shape=1")  # there is one rank
    exec(
        f"async def snippet():\n{textwrap.indent(text, '    ')}" if "await" in text else text, names
    )
    if "snippet" in names:
        asyncio.run(names["snippet"]())


def _serve_and_call(text, make_rig, monkeypatch):
    rig = make_rig([{"from": x, "to": y, "payloadSize": "64Ki"} for x, y in ("ab", "ba")])
    front, worker = rig.add("a"), rig.add("b")
    rig.wait_connected()
    *calls, serves = re.split("# In (?:each other stage|the stage that generates)", text)
    source = f"import stagewire; generate = prefill = str.upper\n{serves}"
    monkeypatch.setenv("STAGEWIRE_SOCKET", str(front.socket))
    with subprocess.Popen([sys.executable, "-c", source], env=worker.env) as process:
        try:
            said = []
            default = "with stagewire.Caller() as c: print(c.submit(prompt).result().value)"
            exec(
                "".join(calls) or default,
                {"stagewire": stagewire, "prompt": "hi", "print": said.append},
            )
            assert "".join(said) == "HI"
        finally:
            process.kill()
