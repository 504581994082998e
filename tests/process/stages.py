"""Callers and workers in a rig's pods."""

import textwrap
import threading

import stagewire
from stagewire import Stage
from tests.process.helpers import program


class Pipeline:
    def __init__(self, rig, stack):
        self.rig, self._stack = rig, stack
        self._workers = {}

    def pod(self, stage):
        pod = self.rig.add(stage)
        self.rig.wait_connected()
        return pod

    def serve(self, stage, handler, **options):
        """A worker on a thread, in a pod of its own."""
        worker = Stage(handler, wire=(pod := self.pod(stage)).wire, **options)
        (thread := threading.Thread(target=worker.run, daemon=True)).start()
        self._stack.callback(thread.join, 20)
        self._stack.callback(worker.stop)
        self._workers[pod] = worker, thread
        return pod

    def stop(self, pod):
        """Stop the worker that `serve` started there, and remove its pod."""
        worker, thread = self._workers.pop(pod)
        worker.stop()
        thread.join(20)
        self.rig.remove(pod)

    def process(self, pod, source, **options):
        run = f"\nstagewire.Stage(handle, **{options}).run()"
        return self._stack.enter_context(program(pod, textwrap.dedent(source) + run))

    def caller(self, kind=stagewire.Caller, **options):
        self.front = self.pod("front")
        caller = kind(wire=self.front.wire, **options)
        if kind is stagewire.Caller:
            self._stack.callback(caller.close, 0)
        return caller


def values(call):
    return [result.value for result in call]


def echo(request):
    return request.payload


def by_id(**handlers):
    """A handler that runs the one that the request's id names."""
    return lambda request: handlers.get(request.id, echo)(request)


def each(request):
    yield from request.payload
