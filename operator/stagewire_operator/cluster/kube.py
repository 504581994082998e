"""The few API calls that the operator makes, on plain dicts.

The client's typed models refuse fields that they do not know, and users' templates have those.
"""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

import aiohttp
import msgspec
import yaml
from kubernetes.aio import client, config

from stagewire_operator.cluster.kinds import POD, Kind, Object
from stagewire_operator.cluster.metrics import REQUESTS
from stagewire_operator.cluster.throttle import Throttle

T = TypeVar("T")

_REQUEST_SECONDS = 30
_CONNECTIONS = 1000  # more than any one pipeline can keep waiting
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_JSON, _JSON_PATCH = "application/json", "application/json-patch+json"
_MERGE_PATCH = "application/merge-patch+json"


class _QuotingDumper(yaml.CSafeDumper):
    """It quotes every string, since the server reads a bare `y` or `n` as a boolean."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, '"' if tag.endswith(":str") else style)


class ApiError(Exception):
    """A request has failed. `status` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether the server rejected this request. Other errors may be transient."""
        return self.status in (400, 403, 409, 413, 422) or "failed calling webhook" in str(self)


class NamespaceEnding(Exception):
    """The namespace is being deleted, and takes nothing new."""


async def load_configuration() -> Any:
    """The pod's service account, unless there is none or KUBECONFIG is set."""
    configuration = client.Configuration(connection_pool_maxsize=_CONNECTIONS)
    if uses_service_account():
        config.load_incluster_config(configuration)
    else:
        await config.load_kube_config(client_configuration=configuration)
    return configuration


def uses_service_account() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ


class Namespace:
    """The API, within one namespace."""

    def __init__(self, api_client: Any, name: str, throttle: Throttle | None = None) -> None:
        self._client = api_client
        self._throttle = throttle or contextlib.nullcontext
        self.name = name

    async def get(self, kind: Kind, name: str) -> Object | None:
        try:
            return await self._request("GET", kind, name)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def listing(self, kind: Kind, metadata_only: bool = False, **selectors: str) -> Object:
        accept = _METADATA_ONLY if metadata_only else _JSON
        return await self._request("GET", kind, query=selectors, accept=accept)

    async def find(self, kind: Kind, **selectors: str) -> list[Object]:
        items: list[Object] = (await self.listing(kind, False, **selectors))["items"]
        return items

    async def serves(self, *kinds: Kind) -> bool:
        """Whether discovery lists these kinds, all of one group. It needs no namespace."""
        version = kinds[0].api_version
        groups = (await self._request("GET", Kind("", "", "")))["groups"]
        if all(each["groupVersion"] != version for group in groups for each in group["versions"]):
            return False
        found = await self.get(Kind(version, "", ""), "") or {"resources": []}
        return {kind.plural for kind in kinds} <= {each["name"] for each in found["resources"]}

    async def create(self, kind: Kind, body: Object, dry_run: bool = False) -> Object:
        """Create with strict validation, so that a misspelt field is refused and not dropped."""
        body = {"apiVersion": kind.api_version, "kind": kind.name, **body}
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return await self._request("POST", kind, query=query, body=body)

    async def create_normalized(self, kind: Kind, body: Object) -> Object:
        """Create an object whose raw JSON field must be stored as the server would write it.

        The server keeps such a field's bytes from JSON, and writes its own from YAML.
        """
        body = {"apiVersion": kind.api_version, "kind": kind.name, **body}
        text = yaml.dump(body, Dumper=_QuotingDumper, default_flow_style=True)
        return await self._request("POST", kind, body=text, content="application/yaml")

    async def replace(self, kind: Kind, body: Object) -> Object:
        """Replace the object, if it is still at the body's resourceVersion."""
        return await self._request("PUT", kind, body["metadata"]["name"], body=body)

    async def update(self, kind: Kind, target: Object, values: dict[str, Any]) -> Object:
        """Patch values by JSON pointer, if the UID still matches. `/status` must come alone."""
        metadata = target["metadata"]
        patch = [{"op": "test", "path": "/metadata/uid", "value": metadata["uid"]}]
        patch += [{"op": "add", "path": path, "value": value} for path, value in values.items()]
        name = metadata["name"] + ("/status" if "/status" in values else "")
        return await self._request("PATCH", kind, name, body=patch, content=_JSON_PATCH)

    async def merge(self, kind: Kind, target: Object, patch: Object) -> Object:
        """Apply a merge patch, if the UID still matches. Returns {} if the object was gone."""
        name, uid = target["metadata"]["name"], target["metadata"]["uid"]
        patch = patch | {"metadata": patch.get("metadata", {}) | {"uid": uid}}
        try:
            return await self._request("PATCH", kind, name, body=patch, content=_MERGE_PATCH)
        except ApiError as error:
            if error.status != 404:
                raise
            return {}

    async def set_condition(self, name: str, uid: str, condition: Object) -> None:
        """Set one condition of a pod, and leave the others as they are."""
        patch = {"metadata": {"uid": uid}, "status": {"conditions": [condition]}}
        merge = "application/strategic-merge-patch+json"
        await self._request("PATCH", POD, f"{name}/status", body=patch, content=merge)

    async def delete(self, kind: Kind, name: str, uid: str) -> Object:
        """Delete gracefully, if the UID still matches. Returns {} if the object was gone."""
        options: Object = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        try:
            return await self._request("DELETE", kind, name, body=options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            return {}

    async def _request(
        self,
        method: str,
        kind: Kind,
        name: str = "",
        query: dict[str, str] | None = None,
        body: Any = None,
        content: str = _JSON,
        accept: str = _JSON,
    ) -> Object:
        request = await self._client.param_serialize(
            method,
            kind.path(self.name, name),
            query_params=list((query or {}).items()),
            header_params={"Accept": accept, "Content-Type": content},
            body=body,
            auth_settings=["BearerToken"],
        )
        status = 0
        try:
            async with self._throttle():
                response = await self._client.call_api(*request, _request_timeout=_REQUEST_SECONDS)
                data, status = await response.read(), response.status
        except (OSError, aiohttp.ClientError) as error:
            raise ApiError(0, f"the API server does not answer: {error!r}") from None
        finally:
            REQUESTS.labels(method, kind.plural, status).inc()
        if status == 403 and b'"NamespaceTerminating"' in data:
            raise NamespaceEnding
        if status >= 400:
            raise ApiError(status, _message(data))
        answer: Object = msgspec.json.decode(data)
        return answer


async def gather(work: Iterable[Awaitable[T]]) -> list[T]:
    """Run concurrently. Raises only when all have ended, so that none outlasts its pass."""
    results: list[T] = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


def _message(data: bytes) -> str:
    try:
        return str(msgspec.json.decode(data)["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return data.decode(errors="replace")
