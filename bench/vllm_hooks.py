"""Loaded into vLLM's processes by the hand-over benchmark: the same clock for every connector."""

import os
import time
from pathlib import Path
from typing import Any

import torch
from vllm.v1.core.sched.scheduler import Scheduler


def _note(event: str) -> None:
    with Path(os.environ["HANDOVER_LOG"]).open("a") as log:
        print(event, time.monotonic(), file=log)


class TimedScheduler(Scheduler):  # type: ignore[misc]
    def _connector_finished(self, request: Any) -> Any:
        if (request.kv_transfer_params or {}).get("do_remote_decode"):
            _note("prefilled")
        return super()._connector_finished(request)

    def _update_from_kv_xfer_finished(self, output: Any) -> None:
        if output.finished_recving:
            _note("failed" if output.failed_recving or output.invalid_block_ids else "received")
        super()._update_from_kv_xfer_finished(output)


def __getattr__(name: str) -> Any:
    """vLLM's MooncakeConnector asks torch for an accelerator's index, which a CPU build refuses."""
    if name != "MooncakeConnector":
        raise AttributeError(name)
    from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector

    torch.accelerator.current_device_index = lambda: 0
    return mooncake_connector.MooncakeConnector
