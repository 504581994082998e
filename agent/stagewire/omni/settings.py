"""A connector's config, with the keys and the rules of vLLM-Omni's Yuanrong connector."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from stagewire.addresses import is_loopback, main_address
from stagewire.protocol.local import EngineSetup
from stagewire.standalone import StandaloneConfig
from stagewire.units import GiB

DEFAULT_PORT = 50051  # vLLM-Omni's, for its own connectors
PUT_SECONDS = 20.0  # the wait for room, unless the head reports the request as live
_CHOOSE = frozenset({"", "auto", "*", "0.0.0.0", "::"})
_DELIVERY_SECONDS = 86_400.0
_LOOPBACK = "127.0.0.1"
_NO_TOKEN = b"stagewire, with no token"  # no secret: the agents check each other's user instead
_UNSET = re.compile(r"\$\{?(\w+)")
_ENGINES = "Stream", "Mooncake", "Yuanrong"
TOKEN_ADVICE = "give every stage's connector the same `token`, or set `insecure: true`"


class ConnectorSettings:
    """A connector's validated config. A bad value raises a ValueError that names its key."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config: dict[str, Any] = {
            k: os.path.expandvars(v) if type(v) is str else v for k, v in config.items()
        }
        if (role := self._text("role", "sender").lower()) not in ("sender", "receiver"):
            raise ValueError(f"role is {role!r}; it must be sender or receiver")
        self.stage_id = self._integer("stage_id", -1, least=-1)
        self.port = self._port("zmq_port") if "zmq_port" in config else DEFAULT_PORT
        self.rpc_port, self.sender_port = self._port("rpc_port"), self._port("sender_zmq_port")
        self.sender_host = host_or_none(self.config.get("sender_host"))
        self.put_timeout = self._seconds("put_timeout", PUT_SECONDS)
        self.ttl = self._seconds("ttl", 300.0)
        self.drain_timeout = self._seconds("drain_timeout", 30.0)
        self.waits_while_live = not self._text("put_timeout")
        # The runner's data plane stops its stage if a put takes 30 s, unless this says otherwise.
        # Models read their settings from `extra` if there is one, so it has them all.
        self.config["extra"] = {
            "delivery_timeout_s": _DELIVERY_SECONDS,
            **(self.config.get("extra") or self.config),
        }

    @property
    def may_leave_host(self) -> bool:
        return bool(self._token()) or self._text("insecure").lower() == "true"

    @property
    def rank(self) -> int:
        """vLLM's rank in its tensor-parallel group, unless a device is named."""
        for key in ("memory_pool_device", "device_name"):
            if named := re.fullmatch(r"(?:npu|cuda):(\d+)", self._text(key)):
                return int(named[1])
        try:
            return int(
                sys.modules["vllm.distributed.parallel_state"].get_tensor_model_parallel_rank()
            )
        except (KeyError, AssertionError, AttributeError, RuntimeError):  # there is no group
            return int(os.environ.get("LOCAL_RANK") or 0)

    def agent_config(self) -> StandaloneConfig:
        """The config for the agent that a connector starts on a bare host."""
        listening, advertised = self._addresses()
        protocol = self._text("protocol")
        on_ascend = protocol in ("ascend", "hccl", "npu") and importlib.util.find_spec("torch_npu")
        named = self._text("memory_pool_device", "npu" if on_ascend else "cpu")
        device = named.lower().partition(":")[0]
        device = "npu" if device == "auto" else device
        if device not in ("cpu", "cuda", "npu"):
            raise ValueError(f"memory_pool_device is {device!r}; it must be cpu, cuda or npu")
        usual = "Yuanrong" if device == "npu" else "Mooncake" if protocol == "rdma" else "Stream"
        if (engine := self._text("engine", usual)) not in _ENGINES:
            raise ValueError(f"engine is {engine!r}; it must be {' or '.join(_ENGINES)}")
        if engine == "Stream" and protocol == "rdma":
            raise ValueError("engine Stream has only TCP; for protocol rdma, use Mooncake")
        if engine != "Stream" and not self.may_leave_host:
            where = "every interface" if engine == "Mooncake" else "a port that any user can reach"
            raise ValueError(
                f"{engine} listens on {where}, with no authentication; to accept that,"
                f" {TOKEN_ADVICE}"
            )
        device = "cpu" if engine == "Stream" else device
        nics = self._text("device_name") if engine == "Mooncake" else ""
        ports = (self.rpc_port,) * (self.rank + 1) if self.rpc_port else ()
        setup = EngineSetup(device, protocol, ports, "" if nics == "auto" or ":" in nics else nics)
        return StandaloneConfig(
            listening,
            advertised,
            self.port,
            self._token().encode() or _NO_TOKEN,
            self._integer("memory_pool_size", GiB, least=1),
            engine,
            setup,
            self.ttl,
            drain_timeout=self.drain_timeout,
            own_user_only=not self.may_leave_host,
        )

    def _port(self, key: str) -> int:
        """The port under `key`, or 0 for any."""
        port = 0 if self._text(key).lower() in ("", "auto") else self._integer(key, 0, least=0)
        if port > 0xFFFF:
            raise ValueError(f"{key} is {port}; a port is at most 65535")
        return port

    def _integer(self, key: str, default: int, least: int) -> int:
        text = self._resolved(key, str(default))
        if not re.fullmatch(r"-?\d+(\.0)?", text) or int(float(text)) < least:
            raise ValueError(f"{key} is {text!r}; it must be a whole number, {least} or more")
        return int(text.removesuffix(".0"))

    def _addresses(self) -> tuple[str, str]:
        """Where to listen, and what to tell others."""
        if host := host_or_none(self._resolved("host")):
            if not is_loopback(host) and not self.may_leave_host:
                raise ValueError(
                    f"host is {host}, where other machines could connect; {TOKEN_ADVICE}"
                )
            return host, host
        if not self.may_leave_host:
            return _LOOPBACK, _LOOPBACK
        advertised = host_or_none(os.environ.get("VLLM_HOST_IP")) or main_address()
        return "::" if ":" in advertised else "0.0.0.0", advertised

    def _token(self) -> str:
        token = self._text("token")
        if _UNSET.match(token):  # or its name would be the secret
            raise ValueError("token refers to an environment variable that is not set")
        return token

    def _seconds(self, key: str, default: float) -> float:
        text = self._resolved(key, str(default))
        if not re.fullmatch(r"\d+(\.\d*)?", text):
            raise ValueError(f"{key} is {text!r}; it must be a number of seconds")
        return float(text)

    def _resolved(self, key: str, default: str = "") -> str:
        if unset := _UNSET.search(text := self._text(key, default)):
            raise ValueError(
                f"{key} refers to the environment variable {unset[1]}, which is not set"
            )
        return text

    def _text(self, key: str, default: str = "") -> str:
        value = self.config.get(key)
        return default if value is None else str(value).strip() or default


def host_or_none(value: object) -> str | None:
    """The host, or None for a spelling such as "auto" that leaves the choice to us."""
    host = "" if value is None else str(value).strip()
    if host.startswith("[") and host.endswith("]"):  # IPv6, as ZMQ and URLs spell it
        host = host[1:-1]
    return None if host.lower() in _CHOOSE else host
