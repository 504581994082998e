"""`make demo` and `make demo-down`: the chat example, on a cluster if there can be one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from dev import ROOT, clusters, images
from dev.shell import Unavailable, note, run, step, use_cached_tools

EXAMPLE = ROOT / "examples/chat"
DEFAULT_PROMPT = "What is the capital of France?"


def demo(prompt: str) -> None:
    try:
        cluster = clusters.choose("demo")
    except Unavailable as reasons:
        note(f"No cluster ({reasons}), so using `stagewire run`")
        _run_locally(prompt)
    else:
        _run_on(cluster, prompt)


def _run_locally(prompt: str) -> None:
    if sys.platform != "linux":
        raise Unavailable("`stagewire run` needs Linux; start Docker, and the demo will use kind")
    with step("Installing torch and transformers"):
        run(
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "-r",
            EXAMPLE.parent / "requirements.txt",
        )
    with step(f"Asking: {prompt}"):
        stagewire = Path(sys.executable).with_name("stagewire")
        run(stagewire, "run", "pipeline.yaml", "--until=front", env={"PROMPT": prompt}, cwd=EXAMPLE)


def _run_on(cluster: clusters.Cluster, prompt: str) -> None:
    for image in (images.STAGEWIRE, images.EXAMPLES):
        images.build(image)
    cluster.up()
    os.environ["KUBECONFIG"] = str(cluster.kubeconfig)
    os.environ.pop("HELM_KUBECONTEXT", None)
    os.environ.pop("HELM_NAMESPACE", None)
    renewed = [cluster.load(image) for image in (images.STAGEWIRE, images.EXAMPLES)]

    with step("helm install stagewire charts/stagewire"):
        run("helm", "upgrade", "--install", "stagewire", "charts/stagewire", "--wait")
    if any(renewed):  # the tags are the same, so pods of an earlier demo would keep the old code
        _remove_earlier_pods()
    with step("kubectl apply -f examples/chat/pipeline.yaml"):
        run("kubectl", "apply", "-f", EXAMPLE / "pipeline.yaml")
        try:
            run("kubectl", "wait", "--for=condition=Ready", "stagepipeline/chat", "--timeout=10m")
        finally:
            note("kubectl describe stagepipeline chat")
            run("kubectl", "describe", "stagepipeline", "chat")
    with step(f"Asking: {prompt}"):
        run("kubectl", "exec", "service/chat-front", "--", "python", "front.py", prompt)
    programs = Path(shutil.which("kubectl") or ".").parent, Path(sys.executable).parent
    print(
        f"\nThe cluster is still running. `make demo-down` removes it. To look around:\n\n"
        f"  export KUBECONFIG={cluster.kubeconfig}\n"
        f"  export PATH={':'.join(map(str, programs))}:$PATH\n"
        f"  kubectl get stagewire,pods -o wide"
    )


def _remove_earlier_pods() -> None:
    if subprocess.check_output(["kubectl", "get", "stagepipelines", "--output=name"]):
        with step("Replacing the pods of the earlier demo"):
            run("kubectl", "delete", "stagepipeline", "chat", "--ignore-not-found")
            pods = ["pods", "--selector=stagewire.dev/pipeline=chat"]
            run("kubectl", "wait", "--for=delete", *pods, "--timeout=6m")
            run("kubectl", "rollout", "restart", "deployment/stagewire")


def demo_down() -> None:
    use_cached_tools()
    running = [cluster for kind in clusters.KINDS if (cluster := kind("demo")).folder.exists()]
    for cluster in running:
        with step(f"Removing the cluster {cluster.name}"):
            cluster.down()
    if not running:
        note("No demo cluster is running")


if __name__ == "__main__":
    try:
        if sys.argv[1:] == ["down"]:
            demo_down()
        else:
            demo(os.environ.get("PROMPT") or DEFAULT_PROMPT)
    except (Unavailable, subprocess.CalledProcessError) as error:
        sys.exit(f"the demo failed: {error}")
