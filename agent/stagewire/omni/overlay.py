"""The deploy config for a pipeline's pods, as an overlay on the model's own.

vLLM-Omni merges `stages` by id and, within each, replaces whole whatever the overlay names. It then
applies the section for its platform over that, so what must hold is written there too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stagewire.protocol.omni import CONNECTOR_NAME, Layout, StageLayout

Config = dict[str, Any]

# For other connectors, and wrong in a pod. The rest of `extra` is the model's own settings.
_ADDRESSING = frozenset(
    {
        *("host", "zmq_port", "rpc_port", "sender_host", "sender_zmq_port"),
        *("protocol", "device_name", "memory_pool_size", "memory_pool_device"),
    }
)
_LOW_PORT = 1024  # the head works out others from it, on which nothing listens
_SIDES = "input_connectors", "output_connectors"
_BACKEND = "distributed_executor_backend"
_PLATFORMS = "cuda", "npu"


def inherit(chain: Sequence[Config]) -> Config:
    """Merge the connectors, stages and platforms of a chain of configs, given base first."""
    merged: Config = {"connectors": {}, "stages": {}, "platforms": {}}
    for config in chain:
        merged |= {key: config[key] for key in ("edges", _BACKEND) if key in config}
        for name, connector in (config.get("connectors") or {}).items():
            extra = merged["connectors"].setdefault(name, {})
            extra.update(connector.get("extra") or {})
        _merge_stages(merged["stages"], config)
        for platform, section in (config.get("platforms") or {}).items():
            _merge_stages(merged["platforms"].setdefault(platform, {}), section or {})
    return merged


def _merge_stages(by_id: Config, config: Config) -> None:
    for stage in config.get("stages") or ():
        by_id[stage["stage_id"]] = {**by_id.get(stage["stage_id"], {}), **stage}


def mismatches(layout: Layout, base: Config) -> Iterator[str]:
    """Where the spec and the base config disagree, which would make the head wait for ever."""
    ids = {stage.id for stage in layout.stages}
    for missing in sorted(base["stages"].keys() - ids):
        yield f"the base config has a stage {missing}, and spec.stages has none with that id"
    for extra in sorted(ids - base["stages"].keys()) if base["stages"] else ():
        yield f"spec.stages has a stage with id {extra}, and the base config has none"
    listed = {(int(edge["from"]), int(edge["to"])) for edge in base.get("edges") or ()}
    for sender, receiver in sorted((listed | _connectors_of(base).keys()) - set(layout.edges)):
        yield f"the base config has an edge from stage {sender} to {receiver}; add it to spec.edges"


def overlay(layout: Layout, base: Config, base_path: str, own_id: int) -> Config:
    """It has the base's edges and no others, as a stage's role follows from its connectors."""
    edges = list(_connectors_of(base))
    connectors = {_name(edge): _connector(edge, layout, base) for edge in edges}
    stages = []
    for stage in layout.stages:
        own = base["stages"].get(stage.id, {})
        inbound = [edge for edge in edges if edge[1] == stage.id]
        outbound = [edge for edge in edges if edge[0] == stage.id]
        entry = _placement(stage, [own])
        for side in filter(own.get, _SIDES):
            entry[side] = {end: _name(_edge(stage.id, end)) for end in own[side]}
        if stage.id != own_id and not _has_backend(base, own):
            entry[_BACKEND] = "mp"  # or the head checks the stage's size against its own GPUs
        if kv := own.get("omni_kv_config"):
            for edge in (outbound if kv.get("need_send_cache") else inbound)[:1]:
                if mapping := connectors[_name(edge)]["extra"].get("rank_mapping"):
                    entry["omni_kv_config"] = kv | {"rank_mapping": mapping}
        stages.append(entry)
    platforms = {
        name: {"stages": [_placement(s, _layers(base, s.id, [name])) for s in layout.stages]}
        for name in sorted({*_PLATFORMS, *base["platforms"]})
    }
    ours = {"connectors": connectors, "stages": stages, "platforms": platforms}
    return {"base_config": base_path, **ours}


def _has_backend(base: Config, stage: Config) -> bool:
    places = base, stage, stage.get("engine_args", {}), stage.get("engine_extras", {})
    return any(each.get(_BACKEND) for each in places)


def _connector(edge: tuple[int, int], layout: Layout, base: Config) -> Config:
    extra = {k: v for k, v in _connectors_of(base).get(edge, {}).items() if k not in _ADDRESSING}
    extra |= {"host": "auto", "zmq_port": _LOW_PORT, "sender_zmq_port": _LOW_PORT}
    if device := next((pool[2] for pool in layout.device_pools if pool[:2] == edge), None):
        # vLLM-Omni reads this one itself, and then keeps reads off its prefetching thread.
        extra["memory_pool_device"] = device
    stages = {stage.id: stage for stage in layout.stages}
    from_tp, to_tp = (_tp_size(stages[id_], _layers(base, id_, base["platforms"])) for id_ in edge)
    if from_tp and to_tp and from_tp != to_tp:  # where it is not known here, vLLM-Omni infers it
        extra["rank_mapping"] = {"from_tp": from_tp, "to_tp": to_tp}
    return {"name": CONNECTOR_NAME, "extra": extra}


def _layers(base: Config, id_: int, platforms: Iterable[str]) -> list[Config]:
    """A stage's entry in the base, and then in each of these platforms' sections."""
    sections = base["stages"], *(base["platforms"].get(name, {}) for name in platforms)
    return [section.get(id_, {}) for section in sections]


def _tp_size(stage: StageLayout, layers: list[Config]) -> int | None:
    """A stage's tensor-parallel size, or None if its config uses other parallelism too."""
    for layer in layers:
        settings = {**layer, **layer.get("engine_args", {})}
        others = (settings.get(f"{kind}_parallel_size") or 1 for kind in ("data", "pipeline"))
        if "parallel_config" in settings or max(others) > 1:
            return None
    return stage.ranks


def _placement(stage: StageLayout, layers: list[Config]) -> Config:
    """A stage's devices and sizes, in whichever of the forms the last of `layers` has."""
    runtime: Config = {"num_replicas": stage.replicas}
    if stage.devices:
        runtime["devices"] = ",".join(map(str, range(stage.devices)))
    own, size = layers[-1], _tp_size(stage, layers)
    sizes = {"tensor_parallel_size": size} if size else {}
    entry = {"stage_id": stage.id, **runtime, **sizes}
    if "engine_args" in own:
        entry["engine_args"] = sizes
    if "runtime" in own or (len(layers) > 1 and "engine_args" in own):
        entry["runtime"] = own.get("runtime", {}) | runtime
    return entry


def _connectors_of(base: Config) -> dict[tuple[int, int], Config]:
    """By edge, the `extra` that the base gives it."""
    found: dict[tuple[int, int], Config] = {}
    for id_, stage in base["stages"].items():
        for end, connector in (pair for side in _SIDES for pair in (stage.get(side) or {}).items()):
            inline = isinstance(connector, dict)
            extra = connector.get("extra") if inline else base["connectors"].get(connector)
            found.setdefault(_edge(id_, end), extra or {})
    return found


def _edge(id_: int, end: str) -> tuple[int, int]:
    """`end` is such as from_stage_0."""
    other = int(end.rpartition("_")[2])
    return (other, id_) if end.startswith("from") else (id_, other)


def _name(edge: tuple[int, int]) -> str:
    return f"stagewire_{edge[0]}_to_{edge[1]}"
