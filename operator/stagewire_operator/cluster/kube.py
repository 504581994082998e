"""The few API calls that the operator makes, on plain dicts.

The client's typed models refuse fields that they do not know, and users' templates have those.
"""

import json
from dataclasses import dataclass
from typing import Any

from kubernetes.aio import client, config

from stagewire_operator.api import API_VERSION

Object = dict[str, Any]

_REQUEST_SECONDS = 30


@dataclass(frozen=True)
class Kind:
    api_version: str
    name: str

    @property
    def plural(self) -> str:
        return f"{self.name.lower()}s"

    def path(self, namespace: str, name: str = "") -> str:
        root = "/api" if self.api_version == "v1" else "/apis"
        return f"{root}/{self.api_version}/namespaces/{namespace}/{self.plural}/{name}".rstrip("/")


PIPELINE = Kind(API_VERSION, "StagePipeline")
STAGE = Kind(API_VERSION, "PipelineStage")
POD = Kind("v1", "Pod")
SERVICE = Kind("v1", "Service")
SECRET = Kind("v1", "Secret")
EVENT = Kind("v1", "Event")


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NamespaceEnding(Exception):
    """The namespace is being deleted, and takes nothing new."""


async def load_configuration() -> Any:
    """The pod's service account, or else the kubeconfig."""
    configuration = client.Configuration()
    try:
        config.load_incluster_config(configuration)
    except config.ConfigException:
        await config.load_kube_config(client_configuration=configuration)
    return configuration


class Namespace:
    """The API, within one namespace."""

    def __init__(self, api_client: Any, name: str) -> None:
        self._client = api_client
        self.name = name

    async def get(self, kind: Kind, name: str) -> Object | None:
        try:
            return await self._request("GET", kind.path(self.name, name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def find(self, kind: Kind, **selectors: str) -> list[Object]:
        items: list[Object] = (await self._request("GET", kind.path(self.name), selectors))["items"]
        return items

    async def create(self, kind: Kind, body: Object) -> Object:
        """Strictly: a misspelt field is refused, where by default it would be dropped."""
        body = {"apiVersion": kind.api_version, "kind": kind.name, **body}
        return await self._request(
            "POST", kind.path(self.name), {"fieldValidation": "Strict"}, body
        )

    async def update(self, kind: Kind, target: Object, values: dict[str, Any]) -> Object:
        """Set values by JSON pointer, in this object and not in a namesake. All status, or none."""
        metadata = target["metadata"]
        patch = [{"op": "test", "path": "/metadata/uid", "value": metadata["uid"]}]
        patch += [{"op": "add", "path": path, "value": value} for path, value in values.items()]
        path = kind.path(self.name, metadata["name"]) + ("/status" if "/status" in values else "")
        return await self._request("PATCH", path, body=patch)

    async def delete(self, kind: Kind, name: str, uid: str) -> None:
        """Never forced, and never of a namesake."""
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        try:
            await self._request("DELETE", kind.path(self.name, name), body=options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    async def _request(
        self, method: str, path: str, query: dict[str, str] | None = None, body: Any = None
    ) -> Object:
        content_type = "application/json-patch+json" if method == "PATCH" else "application/json"
        request = await self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = await self._client.call_api(*request, _request_timeout=_REQUEST_SECONDS)
        data = await response.read()
        if response.status == 403 and b'"NamespaceTerminating"' in data:
            raise NamespaceEnding
        if response.status >= 400:
            raise ApiError(response.status, _message(data))
        answer: Object = json.loads(data)
        return answer


def _message(data: bytes) -> str:
    try:
        return str(json.loads(data)["message"])
    except (ValueError, KeyError, TypeError):
        return data.decode(errors="replace")
