"""Sets module attributes when Python starts, for `bench.shortcuts`.

STAGEWIRE_BENCH_SET has one `module:attribute=value` to a line. The attribute may be dotted, and
the value is a Python expression.
"""

import functools
import importlib
import os
import sys


def _apply(setting: str) -> None:
    target, _, value = setting.partition("=")
    module_name, _, path = target.partition(":")
    module = importlib.import_module(module_name)
    *owners, attribute = path.split(".")
    owner = functools.reduce(getattr, owners, module)
    getattr(owner, attribute)  # or a renamed one would leave its shortcut on
    setattr(owner, attribute, eval(value, vars(module)))


for _setting in os.environ["STAGEWIRE_BENCH_SET"].splitlines():
    try:
        _apply(_setting)
    except Exception as error:  # noqa: BLE001 (Python would print it and carry on)
        print(f"cannot set {_setting}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
