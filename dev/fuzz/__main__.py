"""Runs each target under libFuzzer, side by side. Inputs that it keeps stay in .cache/fuzz."""

import re
import subprocess
import sys

import click

from dev import CACHE

NAMES = (
    *("peer_frames", "client_messages", "payload_headers", "assignments", "pool_records"),
    *("commands", "deploy_configs", "omni_keys"),
)
_FOLDER = CACHE / "fuzz"
_ONE = """
import sys, atheris, numpy, torch
ours = ["stagewire", "stagewire_operator.integrations", "dev.fuzz"]
with atheris.instrument_imports(include=ours):
    from dev.fuzz.targets import TARGETS
atheris.Setup(sys.argv[1:], TARGETS[sys.argv[1]])
atheris.Fuzz()
"""


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--seconds", default=300, type=click.IntRange(1), show_default=True)
def main(names: tuple[str, ...], seconds: int) -> None:
    """Fuzz these parsers, or all. Exits with 1 if any fails."""
    runs = {}
    for name in names or NAMES:
        (corpus := _FOLDER / name).mkdir(parents=True, exist_ok=True)
        limits = f"-max_total_time={seconds}", "-max_len=1024", "-len_control=0", "-timeout=20"
        argv = [
            sys.executable,
            "-c",
            _ONE,
            name,
            *limits,
            f"-artifact_prefix={corpus}-",
            str(corpus),
        ]
        with (_FOLDER / f"{name}.log").open("w") as log:
            runs[name] = subprocess.Popen(argv, stdout=log, stderr=log)
    for name, run in runs.items():
        failed, said = run.wait(), (_FOLDER / f"{name}.log").read_text(errors="replace")
        if failed:
            print(f"{name} FAILED; the input is beside {_FOLDER / name}.log:\n{said[-2500:]}")
        else:
            inputs, edges = re.findall(r"#(\d+)\s+DONE\s+cov: (\d+)", said)[-1]
            print(f"{name}: {int(inputs):,} inputs in {seconds} s, {edges} edges, no failure")
    sys.exit(any(run.returncode for run in runs.values()))


if __name__ == "__main__":
    main()
