"""The targets of `make fuzz`, on seeded random bytes. They add an audit hook, so not in here."""

import subprocess
import sys

from dev import ROOT
from dev.fuzz.__main__ import NAMES

SOURCE = """
import random
from dev.fuzz.targets import TARGETS
for name, target in TARGETS.items():
    for seed in range(300):
        target(random.Random(seed).randbytes(3 * seed))
    print(name)
from dev.fuzz.headers import reached
assert reached["ndarray"] and reached["Tensor"] and len(reached) > 5, reached
"""


def test_no_parser_does_worse_than_refuse():
    said = subprocess.check_output([sys.executable, "-c", SOURCE], cwd=ROOT, text=True)
    assert tuple(said.split()) == NAMES
