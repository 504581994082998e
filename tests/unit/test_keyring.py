"""Which of a pipeline's Secrets are put back when they have gone."""

import asyncio

import pytest

from stagewire_operator.cluster import keyring
from tests.specs import manifest
from tests.unit.planning import settled

RESOURCE = manifest() | {"metadata": {"name": "p", "namespace": "n", "uid": "uid-pipeline"}}


class Secrets(dict):
    """The API server, for this one kind."""

    async def get(self, _, name):
        return super().get(name)

    async def create(self, _, body):
        return self.setdefault(body["metadata"]["name"], body)


@pytest.mark.parametrize("stopping", [False, True])
def test_a_renewed_secret_is_put_back_only_for_pods_that_stay(stopping, monkeypatch):
    monkeypatch.setattr(keyring, "_RECHECK_SECONDS", 0)
    ring = keyring.Keyring(stored := Secrets())
    old = asyncio.run(ring.current(RESOURCE, "", [], []))
    site = settled(manifest(), secret=old)
    pods = list(site.pods)
    new = asyncio.run(ring.current(RESOURCE, "today", site.revisions, pods))
    site.world_fields["secret"] = new
    site.step()
    for pod in pods:
        site.change(pod, terminating=stopping)

    del stored[old.name]
    assert asyncio.run(ring.current(RESOURCE, "today", site.revisions, site.pods)) == new != old
    assert (old.name in stored) == (not stopping)
