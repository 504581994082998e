"""OpenTelemetry spans: one for a call, and one for each handler that it passes.

A program that has not imported OpenTelemetry makes none, and passes on the context that it got.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence

from stagewire.version import __version__


def is_active() -> bool:
    return "opentelemetry.trace" in sys.modules


class Span:
    def __init__(
        self,
        name: str,
        kind: str,
        attributes: Mapping[str, str | int | float],
        parent: dict[str, str] | None = None,
        links: Sequence[Span] = (),
    ) -> None:
        """`parent` is another span's carrier. Without one, the parent is the current span."""
        from opentelemetry import propagate, trace

        context = None if parent is None else propagate.extract(parent)
        self._span: trace.Span = trace.get_tracer("stagewire", __version__).start_span(
            name,
            context,
            trace.SpanKind[kind],
            {f"stagewire.{key}": value for key, value in attributes.items()},
            [trace.Link(each._span.get_span_context()) for each in links],
        )
        self._context = trace.set_span_in_context(self._span, context)
        carrier: dict[str, str] = {}
        propagate.inject(carrier, self._context)
        self.carrier = carrier or parent  # a program with no SDK may inject nothing

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        from opentelemetry import context

        token = context.attach(self._context)
        try:
            yield
        finally:
            context.detach(token)

    def add_event(self, name: str, reason: str) -> None:
        self._span.add_event(name, {"stagewire.reason": reason})

    def end(self, error: str = "") -> None:
        from opentelemetry.trace import StatusCode

        if error:
            self._span.set_status(StatusCode.ERROR, error)
        self._span.end()


@contextlib.contextmanager
def current_for(stage: str, spans: Sequence[Span]) -> Iterator[None]:
    """Around a handler. A batch has a span of its own, which links to those of its requests."""
    with contextlib.ExitStack() as stack:
        span = spans[0]
        if len(spans) > 1:
            span = Span(
                f"{stage} batch", "INTERNAL", {"batch.size": len(spans)}, span.carrier, spans
            )
            stack.callback(span.end)
        with span.as_current():
            yield
