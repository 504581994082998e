"""What a worker with vLLM's Python runs first. The benchmark's own cannot import `programs`."""

import importlib
import sys

from dev import peers


def make_stage(*arguments: object) -> object:
    sys.path.remove(str(peers.FOLDER))  # vLLM-Omni would load every engine there, and crash
    return importlib.import_module("bench.omni.programs").Stage(*arguments)
