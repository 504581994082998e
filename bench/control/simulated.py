"""Simulated kubelets and agents, for more pods than a machine can run. Nothing here is real.

The kubelet gives each pod a loopback address and calls it ready. The agent speaks the real control
protocol, with CURVE, and claims every link that it is assigned. It moves no payload.
"""

import asyncio
import base64
import itertools
import resource
from datetime import UTC, datetime
from typing import Any

import msgspec
import zmq
from kubernetes.aio import client

from stagewire.curve import KeyPair, control_socket, endpoint
from stagewire.protocol import VERSION
from stagewire.protocol.control import HEARTBEAT_SECONDS, Assignment, Heartbeat, Report, Routes
from stagewire.protocol.figures import Figures
from stagewire_operator.api import UNPLACED_LABEL
from stagewire_operator.api.quantities import timestamp
from stagewire_operator.cluster.kinds import LEASE, POD, SECRET, Object
from stagewire_operator.cluster.kube import Namespace, load_configuration
from stagewire_operator.cluster.observe import plan_of
from stagewire_operator.control.hub import control_context

NODE = "simulated"
_AT_ONCE = 8
_PLACED = f"!{UNPLACED_LABEL}"


class Node:
    def __init__(self, api_client: Any) -> None:
        self._client = api_client
        self._api = Namespace(api_client, "default")
        self._context = control_context()
        self._hosts = (f"127.1.{n // 250}.{1 + n % 250}" for n in itertools.count())
        self._secrets: dict[str, bytes] = {}
        self._turn = asyncio.Semaphore(_AT_ONCE)

    async def run(self) -> None:
        seen = set()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._stay_alive())
            while True:  # a watch of whole pods would cost this process more than all else it does
                bound = f"status.phase=Pending,spec.nodeName={NODE}"
                for pod in await self._api.find(POD, fieldSelector=bound, labelSelector=_PLACED):
                    if pod["metadata"]["uid"] not in seen:
                        seen.add(pod["metadata"]["uid"])
                        group.create_task(self._start(pod))
                await asyncio.sleep(1)

    async def _stay_alive(self) -> None:
        leases = Namespace(self._client, "kube-node-lease")
        lease = await leases.create(LEASE, {"metadata": {"name": NODE}, "spec": {}})
        while True:
            now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            lease = await leases.replace(LEASE, lease | {"spec": {"renewTime": now}})
            await asyncio.sleep(10)

    async def _start(self, pod: Object) -> None:
        host, now = next(self._hosts), timestamp(datetime.now(UTC).timestamp())
        ready = [
            {"type": kind, "status": "True", "lastTransitionTime": now}
            for kind in ("Ready", "ContainersReady")
        ]
        status = {"phase": "Running", "podIP": host, "podIPs": [{"ip": host}], "conditions": ready}
        async with self._turn:
            socket = await self._listen(pod, host)
            await self._api.update(POD, pod, {"/status": status})
        if socket:
            await _be_agent(socket, pod["metadata"]["uid"])

    async def _listen(self, pod: Object, host: str) -> Any:
        if (plan := plan_of(pod)) is None:
            return None
        name = next(v["secret"]["secretName"] for v in pod["spec"]["volumes"] if "secret" in v)
        if name not in self._secrets and (found := await self._api.get(SECRET, name)):
            self._secrets[name] = base64.b64decode(found["data"]["secret"])
        socket = control_socket(
            self._context, zmq.ROUTER, KeyPair.derive(self._secrets[name], "agent")
        )
        socket.curve_server = True
        socket.bind(endpoint(socket, host, plan.agent.ports.control))
        return socket


async def _be_agent(socket: Any, uid: str) -> None:
    operator, held = b"", None
    while True:
        message: Heartbeat | Report = Heartbeat(uid, Figures({}, {}, False), True)
        if await socket.poll(int(1000 * HEARTBEAT_SECONDS)):
            operator, body = await socket.recv_multipart()
            held = msgspec.msgpack.decode(body, type=Assignment) if body else held
            routes = held.routes if held else Routes()
            senders = {stage: tuple(s.uid for s in each) for stage, each in routes.inbound.items()}
            receivers = {stage: each.receivers for stage, each in routes.outbound.items()}
            message = Report(uid, held, senders, receivers, {}, {}, protocol=VERSION)
        if operator:
            await socket.send_multipart([operator, msgspec.msgpack.encode(message)])


async def _main() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    async with client.ApiClient(await load_configuration()) as api_client:
        await Node(api_client).run()


if __name__ == "__main__":
    asyncio.run(_main())
