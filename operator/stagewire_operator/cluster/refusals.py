"""What the API server has refused in one pass, for the status to show."""

import contextlib
from collections.abc import Iterator

from stagewire_operator.cluster.kube import ApiError
from stagewire_operator.plan.world import Problem


class Refusals(dict[str, Problem]):
    """The first for each stage."""

    @contextlib.contextmanager
    def recording(self, stage: str, what: str) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            if not error.is_refusal:
                raise
            self.setdefault(stage, Problem("Refused", f"the API server refused {what}: {error}"))
