"""vLLM-Omni's own classes, as the injected folder of an IPv6 pod patches them."""

import asyncio
import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from dev.rig import wait_until
from stagewire.omni.inject import inject
from stagewire.omni.serving import worker
from stagewire.omni.serving.worker import DRAINED, STOPPING

HOST = "[::1]"


@pytest.mark.skipif(not importlib.util.find_spec("vllm_omni"), reason="it needs vLLM-Omni")
def test_in_a_process_of_a_pod(tmp_path):
    inject(tmp_path)
    (tmp_path / "deploy.yaml").touch()
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"], "."])
    env = os.environ | {"PYTHONPATH": path, "STAGEWIRE_HOST": "::1", "FOLDER": str(tmp_path)}
    subprocess.run([sys.executable, __file__, "--headless"], env=env, check=True)


def check_connectors():
    from vllm_omni.distributed.omni_connectors import OmniConnectorFactory
    from vllm_omni.distributed.omni_connectors.utils.kv_utils import kv_zmq_port

    assert OmniConnectorFactory._registry["SharedMemoryConnector"].__name__ == "StagewireConnector"
    assert kv_zmq_port(50051, 0, local_rank=0, replica_id=1000) < 1 << 16


def check_registration():
    from vllm_omni.engine import stage_engine_startup as startup

    (master := startup.OmniMasterServer(HOST, 20003, [1])).start()
    answer = startup.register_stage_with_omni_master(
        omni_master_address=HOST,
        omni_master_port=20003,
        omni_stage_id=1,
        replica_id=None,
        replica_bind_address="::1",
    )
    assert answer.handshake_address.startswith(f"tcp://{HOST}:")
    master.stop()


class Scheduler:
    num_waiting_for_streaming_input = 1

    def get_num_unfinished_requests(self):
        return 0


def check_drain(folder):
    from vllm_omni.distributed import omni_coordinator as coordination
    from vllm_omni.engine.stage_pool import StagePool, StageUnavailableError

    coordinator = coordination.OmniCoordinatorRuntime(host=HOST, heartbeat_timeout=30)
    pool = StagePool(1, [SimpleNamespace(request_address=name) for name in ("worker", "lost")])
    pool.attach_hub(hub := coordination.OmniCoordClientForHub(coordinator.pub_address))
    pool._affinity |= {"passed on": "worker", "unread": "worker", "unfinished": "lost"}
    finished = {"passed on": {0, 1}, "unread": {0}, "unfinished": {0, 1}}
    pool.request_states = {k: SimpleNamespace(finished_stage_ids=v) for k, v in finished.items()}
    pool.attach_load_balancer(coordination.RandomBalancer())
    scheduler, worker._may_have_unsent = Scheduler(), lambda: False  # there is no agent here

    def lengths():
        return [each.queue_length for each in hub.get_replica_list().replicas]

    def join(name):
        return coordination.create_stage_coord_client(
            coord_zmq_addr=coordinator.router_address,
            input_addr=name,
            output_addr="",
            stage_id=1,
            queue_length_getter=scheduler.get_num_unfinished_requests,
        )

    assert (folder / "loading").exists()
    client = join("worker")
    assert not (folder / "loading").exists()
    wait_until(pool._collect_serviceable_replicas)

    assert worker._report(client) == 1

    (folder / "stopping").touch()
    wait_until(lambda: lengths() == [STOPPING])
    assert pool._collect_serviceable_replicas() == []
    assert any(folder.glob("serving-*"))
    pool.DISPATCH_WAIT_TIMEOUT_S = 0.2
    for seconds in "0.2", "0.0":
        with pytest.raises(StageUnavailableError, match=f"after {seconds}s"):
            asyncio.run(pool.pick("new"))
    scheduler.num_waiting_for_streaming_input = 0
    wait_until(lambda: lengths() == [DRAINED])
    wait_until(lambda: not any(folder.glob("serving-*")))
    assert list(map(pool.invalidate_addr, ["worker", "lost"])) == [["unread"], ["unfinished"]]

    with contextlib.closing(join("stopped while it loaded")):
        assert wait_until(lambda: lengths()[1:]) == [STOPPING]
    hub.close()
    coordinator.close()


if __name__ == "__main__":
    check_connectors()
    check_registration()
    check_drain(Path(os.environ["FOLDER"]))
