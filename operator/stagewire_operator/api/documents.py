"""From a file's bytes to its documents, reading YAML and JSON as kubectl does."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, ClassVar

import yaml
from yaml.composer import Composer

from stagewire_operator.api import InvalidSpec

_YAML = "tag:yaml.org,2002:"
_BOM = re.compile(b"^" + codecs.BOM_UTF8, re.MULTILINE)  # `cat` leaves one for each file
_SPACE = re.compile(r"\s*")
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml allows kubectl's tabs


def read_documents(data: bytes) -> list[Any]:
    data = _BOM.sub(b"", data)
    try:
        return list(_json_values(data))  # YAML would refuse JSON that is indented with tabs
    except ValueError:
        pass
    try:
        return list(yaml.load_all(data, _Loader))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InvalidSpec(f"{line}not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise InvalidSpec(f"byte {error.position} is not text; save the file as UTF-8") from None


def _json_values(data: bytes) -> Iterator[Any]:
    """One or several, as `jq` prints them."""
    text, end = data.decode(json.detect_encoding(data)), 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        value, end = json.JSONDecoder().raw_decode(text, space.end())
        yield value


class _Composer(Composer):
    """In place of libyaml's, which recurses without a limit."""

    peek_event: Any

    def compose_node(self, parent: Any, index: Any) -> Any:
        if not isinstance(event := self.peek_event(), yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # a name may be used again
        return super().compose_node(parent, index)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_YAML}merge":
                if key.value in seen:
                    raise _fault(key, f"the key {key.value!r:.80} appears twice; keep only one")
                seen.add(key.value)
                key.tag = f"{_YAML}str"
        return node


class _Loader(_Composer, _SafeLoader):  # type: ignore[misc]
    bool_values: ClassVar[dict[str, bool]] = {**_SafeLoader.bool_values, "y": True, "n": False}

    def __init__(self, data: bytes) -> None:
        _SafeLoader.__init__(self, data)
        _Composer.__init__(self)

    def construct_typed(self, node: yaml.Node) -> Any:
        text, kind = self.construct_scalar(node), node.tag.removeprefix(_YAML)
        if ":" in text:  # PyYAML would read 22:22 in base 60
            return text
        try:
            return getattr(self, f"construct_yaml_{kind}")(node)
        except (ValueError, LookupError):
            raise _fault(node, f"{text!r:.80} is no {kind}; put it in quotes") from None

    def construct_untagged(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return node.value
        is_list = isinstance(node, yaml.SequenceNode)
        return self.construct_yaml_seq(node) if is_list else self.construct_yaml_map(node)


def _fault(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


for _tag in (None, f"{_YAML}timestamp", f"{_YAML}value"):
    _Loader.add_constructor(_tag, _Loader.construct_untagged)
for _tag in ("bool", "int", "float"):
    _Loader.add_constructor(_YAML + _tag, _Loader.construct_typed)
_Loader.add_implicit_resolver(f"{_YAML}bool", re.compile("^[yYnN]$"), "yYnN")
_Loader.add_implicit_resolver(
    f"{_YAML}float", re.compile(r"^[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), "0123456789"
)
