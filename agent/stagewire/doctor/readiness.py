"""A pod's init step: each of its engines must really read.

python -m stagewire.doctor.readiness
"""

import os
import sys

from stagewire.errors import EngineUnavailable, StagewireError
from stagewire.wire import connect


def check() -> None:
    with connect() as wire:
        kinds = sorted({end.engine for end in wire.client.welcome.edges if end.engine})
    for kind in kinds:
        try:
            wire.client.try_engine(kind)
        except StagewireError as error:
            raise EngineUnavailable(f"engine {kind} does not work: {error}") from None


if __name__ == "__main__":
    status = 0
    try:
        check()
    except StagewireError as error:
        print(error, file=sys.stderr)
        status = 1
    sys.stdout.flush()
    os._exit(status)  # or the engines' own last words would follow ours
