"""Rewriting the two things that JSON tools write and YAML forbids.

One is a character escaped as a surrogate pair, as `json.dump` writes an emoji. The other is a
series of objects with no `---` between them, as `jq` prints. libyaml refuses both before a loader
could step in. Its tokens show where they are, so any other text stays as it is, on its line.
"""

import contextlib
import json
import re
from collections.abc import Iterator

import yaml

_ESCAPE = re.compile(r"(\\u[dD][89abAB]..\\u[dD][c-fC-F]..)|\\.")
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
    parts, copied = [], 0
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
        start, end = token.start_mark.index, token.end_mark.index
        if isinstance(token, yaml.ScalarToken) and token.style == '"':
            yield start, end, _ESCAPE.sub(_join_pair, text[start:end])
        elif isinstance(token, yaml.FlowMappingStartToken) and follows_object:
            yield start, start, "\n--- " if token.start_mark.column else "--- "
        depth += isinstance(token, _OPENING) - isinstance(token, _CLOSING)
        follows_object = depth == 0 and isinstance(token, yaml.FlowMappingEndToken)
        if depth > _DEEPEST:
            return


def _join_pair(escape: re.Match[str]) -> str:
    if pair := escape[1]:
        character = json.loads(f'"{pair}"')
        return f"\\U{ord(character):08X}"
    return escape[0]
