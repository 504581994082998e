"""From a file's bytes to its documents, reading YAML and JSON as kubectl does."""

import re
import sys
from typing import Any, ClassVar

import yaml
from yaml import CSafeLoader  # unlike the one in Python, it allows tabs where kubectl does
from yaml.composer import Composer
from yaml.reader import Reader, ReaderError

from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.json_as_yaml import as_yaml

_YAML = "tag:yaml.org,2002:"
_MERGE = f"{_YAML}merge"
_NUMBER = re.compile(r"^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?$")
_BOM = re.compile("^\ufeff", re.MULTILINE)  # `cat` leaves one for each file
_PLAINER = {
    "exceeded maximum nesting depth": "the file is nested too deeply",
    "found character that cannot start any token": (
        "indent with spaces, not tabs, and quote a value that starts with @, % or `"
    ),
    "did not find expected <document start>": "put a line with --- between documents",
    "found invalid Unicode character escape code": (
        "an escape is half a surrogate pair, or out of range; write the character itself"
    ),
}


def read_documents(data: bytes) -> list[Any]:
    """JSON is read as the YAML that it also is. Raises InvalidSpec."""
    try:
        text = _BOM.sub("", Reader(data).buffer.removesuffix("\0"))
        return list(yaml.load_all(as_yaml(text), _Loader))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        problem = _PLAINER.get(str(error.problem), error.problem)
        raise InvalidSpec(f"{line}not valid YAML: {problem}") from None
    except ReaderError as error:
        raise InvalidSpec(f"byte {error.position} is not text; save the file as UTF-8") from None


class _Composer(Composer):
    """Refuses repeated keys. It replaces libyaml's composer, which recurses without a limit."""

    peek_event: Any

    def __init__(self) -> None:
        Composer.__init__(self)
        self._repeated: list[yaml.Node] = []  # repeated keys; only a StagePipeline is refused

    def compose_node(self, parent: Any, index: Any) -> Any:
        if not isinstance(event := self.peek_event(), yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # a name may be used again
        return super().compose_node(parent, index)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        earlier, fields = len(self._repeated), {}
        node = super().compose_mapping_node(anchor)
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                self._repeated += [key] * (key.value in fields)
                fields[key.value], key.tag = value.value, f"{_YAML}str"
        if fields.get("kind") == "StagePipeline" and len(self._repeated) > earlier:
            key = self._repeated[earlier]
            raise _fault(key, f"the key {key.value!r:.80} appears twice; keep only one")
        return node


class _Loader(_Composer, CSafeLoader):
    bool_values: ClassVar[dict[str, bool]] = {**CSafeLoader.bool_values, "y": True, "n": False}

    def __init__(self, text: str) -> None:
        CSafeLoader.__init__(self, text)
        _Composer.__init__(self)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Expand merge keys. The last value of a key wins, even if it comes from a merge."""
        pairs = []
        for key, value in node.value:
            if key.tag != _MERGE:
                pairs.append((key, value))
                continue
            for each in value.value[::-1] if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(each, yaml.MappingNode):
                    raise _fault(each, "only a mapping can be merged")
                self.flatten_mapping(each)
                pairs += each.value
        node.value = [*dict(reversed(pairs)).items()][::-1]  # or merges of merges would multiply

    def construct_typed(self, node: yaml.ScalarNode) -> Any:
        text, kind = self.construct_scalar(node), node.tag.removeprefix(_YAML)
        if ":" in text:  # PyYAML would read 22:22 in base 60
            return text
        try:
            value = getattr(self, f"construct_yaml_{kind}")(node)
        except (ValueError, LookupError):
            raise _fault(node, f"{text!r:.80} is no {kind}; put it in quotes") from None
        return text if abs(value) > sys.float_info.max else value  # such as the hash 123e4567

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
_Loader.add_implicit_resolver(f"{_YAML}int", re.compile("^[-+]?0o[0-7]+$"), "-+0")
_Loader.add_implicit_resolver(f"{_YAML}float", _NUMBER, "-+.0123456789")
