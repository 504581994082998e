"""Rewriting what JSON tools write and YAML would refuse or misread.

- A character escaped as a surrogate pair, as `json.dump` writes an emoji.
- A Unicode line separator in a string, which YAML would take for the end of a line.
- A series of objects with no `---` between them, as `jq` prints.

libyaml acts on these before a loader could step in. Its tokens show where they are, so any other
text stays as it is.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import cast

import yaml

_ESCAPE = re.compile(r"(\\u[dD][89abAB]..\\u[dD][c-fC-F]..)|\\.")
_LINE_SEPARATORS = str.maketrans({"\x85": r"\N", "\u2028": r"\L", "\u2029": r"\P"})
_SURROGATE_PREFIX = re.compile(r"\\u[dD]")
_OPENING = (
    yaml.BlockMappingStartToken,
    yaml.BlockSequenceStartToken,
    yaml.FlowMappingStartToken,
    yaml.FlowSequenceStartToken,
)
_CLOSING = yaml.BlockEndToken, yaml.FlowMappingEndToken, yaml.FlowSequenceEndToken
_DEEPEST = 1000  # the loader refuses more, and scanning takes time in the square of the depth


def as_yaml(text: str) -> str:
    parts, copied = list[str](), 0
    with contextlib.suppress(yaml.YAMLError):  # the loader reports the first fault
        for start, end, replacement in _edits(text):
            parts += text[copied:start], replacement
            copied = end
    return "".join([*parts, text[copied:]])


def _edits(text: str) -> Iterator[tuple[int, int, str]]:
    """The start and end of each part to replace, and its replacement."""
    scannable = _SURROGATE_PREFIX.sub(r"\\u0", text)  # of the same length
    depth, follows_object = 0, False
    for token in yaml.scan(scannable, yaml.CSafeLoader):
        first, last = cast(yaml.Mark, token.start_mark), cast(yaml.Mark, token.end_mark)
        start, end = first.index, last.index
        if isinstance(token, yaml.ScalarToken) and token.style == '"':
            yield start, end, _ESCAPE.sub(_join_pair, text[start:end]).translate(_LINE_SEPARATORS)
        elif isinstance(token, yaml.FlowMappingStartToken) and follows_object:
            yield start, start, "\n--- " if first.column else "--- "
        depth += isinstance(token, _OPENING) - isinstance(token, _CLOSING)
        follows_object = depth == 0 and isinstance(token, yaml.FlowMappingEndToken)
        if depth > _DEEPEST:
            return


def _join_pair(escape: re.Match[str]) -> str:
    if pair := escape[1]:
        character = json.loads(f'"{pair}"')
        return f"\\U{ord(character):08X}"
    return escape[0]
