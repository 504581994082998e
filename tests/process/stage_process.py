"""A stage's process that tests of engines drive a line at a time."""

import ast

# Evaluates a line at a time. `pause` holds the next large read until a line comes.
SERVER = """
import asyncio, logging, threading, time
import numpy as np
from stagewire.engines.mooncake import Mooncake
from stagewire.engines.yuanrong import Yuanrong
from tests.process.helpers import MiB, is_payload, payload

def put(key, size=MiB, timeout=30, verb="put"):
    getattr(wire, verb)("b", key, payload(key, size), timeout)

def got(key, size=MiB, timeout=30):
    return is_payload(wire.get("a", key, timeout), key, size)

def around_reads(before):
    for engine in (Mooncake, Yuanrong):
        def read(self, peer, copies, read=engine.read):
            before(copies)
            read(self, peer, copies)
        engine.read = read

def pause():
    def wait(copies, once=[1]):
        if copies[0].size > 1000 and once and once.pop():
            print("'reading'")
            sys.stdin.readline()
    around_reads(wait)

for line in sys.stdin:
    try:
        print(repr(eval(line)))
    except stagewire.StagewireError as error:
        print(repr(f"{type(error).__name__}: {error}"))
"""


class Rank:
    def __init__(self, process):
        self.process = process

    def start(self, line):
        print(line, file=self.process.stdin, flush=True)

    def result(self):
        return ast.literal_eval(self.process.stdout.readline())

    def __call__(self, line):
        self.start(line)
        return self.result()
