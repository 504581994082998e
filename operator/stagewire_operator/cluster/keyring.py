"""A pipeline's Secrets: the one for new pods, and those that older sets still use.

A Secret never changes. Renewal makes another with a new name, as kubelets keep serving what they
have read under the old one. The operator has no right to delete a Secret: `renew-secret` hands the
old one to the pods that use it, and it goes with the last of them.
"""

import base64
import hashlib
import secrets
import time
from collections.abc import Sequence

from stagewire_operator.cluster import builders, children
from stagewire_operator.cluster.kinds import SECRET, Object
from stagewire_operator.cluster.kube import Namespace
from stagewire_operator.control.identity import SECRET_FILE
from stagewire_operator.plan.sizing import digest
from stagewire_operator.plan.world import Pod, Revision, Secret

_RECHECK_SECONDS = 1.0  # Secrets are not watched


class Keyring:
    def __init__(self, api: Namespace) -> None:
        self.values: dict[str, bytes] = {}  # by fingerprint
        self._api = api
        self._seen: dict[str, tuple[float, str]] = {}  # by name: when, and its fingerprint

    async def current(
        self, resource: Object, renewal: str, revisions: Sequence[Revision], pods: Sequence[Pod]
    ) -> Secret:
        """The Secret for new pods, made if need be. `renewal` identifies the last renewal."""
        held = {pod.plan.secret for pod in pods}
        first = children.secret_name(resource)
        if not revisions:
            last = Secret(first, await self._read(first) or min(held, default=""))
        else:
            last = revisions[-1].secret
            # One that went with its last pods stays deleted, though we may still see them stopping.
            in_use = {pod.plan.secret for pod in pods if not pod.terminating}
            for older in {each.secret for each in revisions if each.secret.fingerprint in held}:
                if older.fingerprint in in_use:
                    await self._restore(resource, older)
                else:
                    await self._read(older.name)
        if not last.fingerprint:
            return await self._create(resource, first, renewal)
        if await self._restore(resource, last) and renewal in ("", last.renewal):
            return last
        name = f"{first}-{digest([last.fingerprint, renewal])[:6]}"
        return await self._create(resource, name, renewal)

    async def _restore(self, resource: Object, secret: Secret) -> bool:
        """Recreate a deleted Secret that agents still use. Returns False if its value is lost."""
        found = await self._read(secret.name)
        if not found and secret.fingerprint in self.values:
            body = builders.build_secret(resource, secret.name, self.values[secret.fingerprint])
            found = self._remember(await self._api.create(SECRET, body))
        return found == secret.fingerprint

    async def _create(self, resource: Object, name: str, renewal: str) -> Secret:
        if not (found := await self._read(name)):
            body = builders.build_secret(resource, name, secrets.token_bytes(32))
            found = self._remember(await self._api.create(SECRET, body))
        return Secret(name, found, renewal)

    async def _read(self, name: str) -> str:
        """A Secret's fingerprint, or an empty string if it does not exist."""
        if name in self._seen and time.monotonic() < self._seen[name][0] + _RECHECK_SECONDS:
            return self._seen[name][1]
        stored = await self._api.get(SECRET, name)
        return self._remember(stored) if stored else ""

    def _remember(self, stored: Object) -> str:
        value = base64.b64decode(stored["data"][SECRET_FILE])
        fingerprint = hashlib.sha256(b"stagewire fingerprint" + value).hexdigest()[:12]
        self._seen[stored["metadata"]["name"]] = time.monotonic(), fingerprint
        self.values[fingerprint] = value
        return fingerprint
