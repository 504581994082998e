"""Having a pod try its engines before it is ready.

The check needs the stage's devices, and only one container may ask for those. So it runs

    with no devices                  in an init container
    with devices and a `command`     in the stage's container, before that command
    with devices and no `command`    as its startup probe, as we do not know the image's entrypoint
"""

from collections.abc import Iterable

from stagewire_operator.api import ENGINE_CONTAINER
from stagewire_operator.cluster.containers import init_step_like, is_device, python_of
from stagewire_operator.cluster.kinds import Object

_CHECK = ["-m", "stagewire.doctor.readiness"]
# The check has a process of its own, so that the program finds its devices as it would without.
# Python ignores two signals, which exec would pass on, and process 1 ignores an unhandled SIGTERM.
_CHECK_FIRST = f"""import os, signal, subprocess, sys
signal.signal(signal.SIGTERM, lambda *_: os._exit(143))
if subprocess.call([sys.executable, *{_CHECK}], stdin=subprocess.DEVNULL): sys.exit(1)
for each in signal.SIGPIPE, signal.SIGXFSZ: signal.signal(each, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])"""
_PROBING = {"timeoutSeconds": 300, "periodSeconds": 5, "terminationGracePeriodSeconds": 1}


def add_engine_check(spec: Object, defaulted: Iterable[str]) -> None:
    """`defaulted` are the resources that the namespace gives a container that states none."""
    main = spec["containers"][0]
    limits = dict.fromkeys(defaulted, "1") | (main.get("resources") or {}).get("limits", {})
    python = python_of(command := main.get("command", []))
    if not any(is_device(name) and str(amount) != "0" for name, amount in limits.items()):
        step = init_step_like(main, ENGINE_CONTAINER, _CHECK)
        spec["initContainers"] = [*spec.get("initContainers", ()), step]
    elif command:
        program = command[len(python) - 1 :]  # any wrapper stays in front, and runs once
        main["command"] = [*python, "-I", "-S", "-c", _CHECK_FIRST, *program]
    else:
        main.setdefault("startupProbe", {"exec": {"command": [*python, *_CHECK]}, **_PROBING})
