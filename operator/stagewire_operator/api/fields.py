"""The kinds of value that the resources' fields share.

A `title` is what an error says was expected.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

from stagewire_operator.api.quantities import DURATION_PATTERN, QUANTITY_PATTERN, SIZE_PATTERN

MAX_REPLICAS = 1000
NAME_PATTERN = "^[a-z]([-a-z0-9]*[a-z0-9])?$"

_NAME = "a name of lower-case letters, digits and hyphens that starts with a letter"
Name = Annotated[str, Meta(pattern=NAME_PATTERN, max_length=61, title=_NAME)]
Size = Annotated[
    Annotated[int, Meta(ge=1)] | Annotated[str, Meta(pattern=SIZE_PATTERN)],
    Meta(title="a size in bytes, such as 64Mi, 1.5Gi or 500M"),
]
Duration = Annotated[
    str,
    Meta(
        pattern=DURATION_PATTERN, max_length=48, title="a duration with a unit, such as 300s or 5m"
    ),
]
Replicas = Annotated[int, Meta(ge=0, le=MAX_REPLICAS)]
Amount = Annotated[
    Annotated[int, Meta(ge=0)] | Annotated[str, Meta(pattern="^(100|[1-9]?[0-9])%$")],
    Meta(title="an amount of replicas, such as 1 or 25%"),
]
Labels = Annotated[dict[str, str], Meta(max_length=64)]
Quantity = Annotated[
    Annotated[int, Meta(ge=0)] | Annotated[str, Meta(pattern=QUANTITY_PATTERN)],
    Meta(title='a quantity such as 2, 500m, "1.5" or 1Gi'),
]
Quantities = Annotated[dict[str, Quantity], Meta(max_length=16)]
LabelKey = Annotated[
    str,
    Meta(
        pattern="^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$",
        max_length=253,
        title="a label such as topology.kubernetes.io/zone",
    ),
]


def doc(text: str, **schema: Any) -> Meta:
    """A field's description, and any more of its schema."""
    return Meta(description=text, extra_json_schema=schema or None)


def keyed_by(*keys: str) -> dict[str, Any]:
    """The schema of a list in which no two items have the same keys."""
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": list(keys)}


class ApiType(Struct, rename="camel", kw_only=True, omit_defaults=True, frozen=True):
    """The base of every type in a resource."""
