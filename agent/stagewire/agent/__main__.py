"""The sidecar's command line."""

import argparse
import asyncio
import ctypes
import gc
import logging
import os
import resource
import sys
from pathlib import Path
from typing import Any

import msgspec
import uvloop
import zmq

from stagewire import core
from stagewire.addresses import PortInUse
from stagewire.agent import probe
from stagewire.agent.service import Agent
from stagewire.agent.settings import Settings
from stagewire.errors import StagewireError
from stagewire.protocol.control import PORT_IN_USE
from stagewire.protocol.framing import MAX_FRAME
from stagewire.protocol.local import Drain, Inspect, Request, Trace

log = logging.getLogger("stagewire.agent")

_ASK_SECONDS = 5.0
_DRAIN_SECONDS = 60.0  # an agent that is still starting would miss the SIGTERM that follows
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def main() -> None:
    parser = argparse.ArgumentParser("python -m stagewire.agent", description="A pod's agent.")
    parser.add_argument(
        "verb",
        nargs="?",
        default="serve",
        choices=["serve", "drain", "figures", "trace", "probe-to", "probe-from"],
        help="be the agent; tell the running one to drain; print its figures or a key's trace;"
        " or be one end of `kubectl stagewire measure`",
    )
    parser.add_argument(
        "key", nargs="?", default="", help="the key to trace, or the stage to probe"
    )
    arguments = parser.parse_args()
    level = os.environ.get("STAGEWIRE_LOG_LEVEL", "INFO").upper()
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(message)s")
    try:
        settings = Settings.read(os.environ)
        if arguments.verb == "serve":
            uvloop.run(_serve(settings))
        elif end := {"probe-to": probe.send, "probe-from": probe.receive}.get(arguments.verb):
            end(settings.socket, arguments.key)
        else:
            requests: dict[str, Request] = {
                "drain": Drain(),
                "figures": Inspect(),
                "trace": Trace(arguments.key),
            }
            _ask(settings.socket, requests[arguments.verb])
    except PortInUse as error:
        print(error, file=sys.stderr)
        sys.exit(PORT_IN_USE)
    except (StagewireError, OSError, zmq.ZMQError) as error:
        sys.exit(f"stagewire-agent: {error}")


async def _serve(settings: Settings) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.get_running_loop().set_exception_handler(_crash)
    _tune_memory()
    await Agent(settings).run()


def _tune_memory() -> None:
    # The ledger makes no cycles to speak of, and a full collection walks every payload.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    # Or glibc returns each batch's buffers to the kernel, and faults them in again for the next.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2 * MAX_FRAME)
        mallopt(_M_TRIM_THRESHOLD, 2 * MAX_FRAME)


def _crash(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """After a bug the ledger cannot be trusted, but the pool can: restart from it."""
    error = context.get("exception")
    log.error("%s", context["message"], exc_info=error)
    if error is not None and not isinstance(error, OSError):
        os._exit(70)


def _ask(socket: Path, request: Request) -> None:
    timeout = _DRAIN_SECONDS if isinstance(request, Drain) else _ASK_SECONDS
    answer = core.Client(socket).call(request, timeout)
    print(msgspec.json.format(msgspec.json.encode(answer)).decode())


if __name__ == "__main__":
    main()
