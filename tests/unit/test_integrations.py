"""The files for editors, Argo CD and Flux, run on real statuses and manifests."""

import celpy
import jsonschema
import lupa.lua51
import msgspec
import pytest
import yaml

from dev import ROOT
from stagewire_operator.api.validation import without_nulls
from stagewire_operator.plan.status import blocked
from stagewire_operator.plan.world import Phase, Problem
from tests.specs import ACCEPTED, NEW, REFUSED, manifest, stage
from tests.unit.planning import settled

FOLDER = ROOT / "integrations"
SCHEMA = jsonschema.Draft7Validator(
    yaml.safe_load((FOLDER / "stagepipeline.schema.json").read_text())
)


def test_an_editor_accepts_what_check_does_and_finds_mistakes_in_single_fields():
    assert [
        name for name, each in ACCEPTED.items() if not SCHEMA.is_valid(without_nulls(each))
    ] == []
    mistakes = "misspelt field", "64MB", "quoted tls", "no gang", "no container", "half a core"
    assert [name for name in mistakes if SCHEMA.is_valid(REFUSED[name][0])] == []


def status_when(case):
    edited = [stage("a"), stage("b", template=NEW)]
    site = settled(manifest())
    if case == "invalid":
        return blocked(Problem("InvalidSpec", "wrong"), 1, site.previous, 0)
    spec = {"suspended": {"suspend": True}, "canary": {"rollout": {"canary": "5%"}}}.get(case, {})
    site.apply(manifest(None if case == "settled" else edited, **spec))
    site.step()
    if case == "stalled":
        site.change(site.pods[-1], phase=Phase.STARTING, problem=Problem("CrashLoop", "it crashes"))
    elif case != "rolling":
        site.settle()
    return site.status()


def in_argo(resource):
    lua = lupa.lua51.LuaRuntime()
    lua.globals().obj = lua.table_from(resource, recursive=True)
    return lua.execute((FOLDER / "argocd/health.lua").read_text())["status"]


def in_flux(resource):
    (rules,) = yaml.safe_load((FOLDER / "flux/health.yaml").read_text())["healthCheckExprs"]
    cel, values = celpy.Environment(), {k: celpy.json_to_cel(v) for k, v in resource.items()}
    states = "inProgress", "failed", "current"  # in the order in which it asks
    return next(
        (s for s in states if cel.program(cel.compile(rules[s])).evaluate(values)), states[0]
    )


@pytest.mark.parametrize(
    ("case", "argo", "flux"),
    [
        ("settled", "Healthy", "current"),
        ("rolling", "Progressing", "inProgress"),
        ("stalled", "Degraded", "inProgress"),
        ("canary", "Suspended", "inProgress"),
        ("suspended", "Suspended", "current"),
        ("invalid", "Degraded", "failed"),
    ],
)
def test_health(case, argo, flux):
    resource = {"metadata": {"generation": 1}, "status": msgspec.to_builtins(status_when(case))}
    assert (in_argo(resource), in_flux(resource)) == (argo, flux)
    resource["metadata"]["generation"] = 2
    assert (in_argo(resource), in_flux(resource)) == ("Progressing", "inProgress")
