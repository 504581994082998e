"""What the operator and the programs of a `spec.vllm` or `vllmOmni` pipeline agree on."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

PREFILL, DECODE, ROUTER = "prefill", "decode", "router"  # the stages
API_KEY = "VLLM_API_KEY"
WORKERS_PREFIX = "WORKERS_"  # of the variables that the router is given from prefill's template
LISTEN_VARIABLE = "STAGEWIRE_LISTEN"  # the router's address, unless it listens on every one

# What a server adds to its own arguments as it starts, where the operator cannot see those.
MODEL_VARIABLE = "STAGEWIRE_VLLM_MODEL"
FIRST_VARIABLE, LAST_VARIABLE = "STAGEWIRE_VLLM_FIRST", "STAGEWIRE_VLLM_LAST"
SEPARATOR = "\x1f"  # between flags. Quoting would not survive the kubelet's expansion of $(NAME)

TENSOR_SIZE, DATA_SIZE = ("--tensor-parallel-size", "-tp"), ("--data-parallel-size", "-dp")

_COMMANDS = "vllm", "vllm.entrypoints.cli.main", "vllm-omni", "vllm_omni.entrypoints.cli.main"
# These take their model as a flag.
_API_SERVERS = "vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.api_server.entry"
_MAY_NAME_A_MODEL = re.compile("model|tokenizer|config")  # a flag with that in its name
_NAMING_SEVERAL = "--served-model-name"


class ServeCall(NamedTuple):
    """A command line that starts vLLM's server."""

    program: list[str]  # up to `serve`, with whatever runs it
    arguments: list[str]

    @classmethod
    def find(cls, words: Sequence[str]) -> ServeCall | None:
        for at, word in enumerate(words):
            before = words[at - 1].rpartition("/")[2] if at else ""
            is_serve = word == "serve" and before in _COMMANDS
            if is_serve or word in _API_SERVERS:
                return cls(list(words[: at + 1]), list(words[at + 1 :]))
        return None

    @property
    def model(self) -> str | None:
        """The one that it names first, or by a flag."""
        is_first = bool(self.arguments) and not self.arguments[0].startswith("-")
        return self.arguments[0] if is_first else flag_value(self.arguments, "--model")

    def completed(
        self, model: str, ranks: int, first: Sequence[str], last: Sequence[str]
    ) -> list[str]:
        """Its arguments, with the model and a parallel size unless they have those.

        They win over the flags in `first`, and those in `last` win over them.
        """
        own = self.arguments
        is_sized = flag_value([*first, *own], *TENSOR_SIZE, *DATA_SIZE, "--config") is not None
        if ranks > 1 and not is_sized:
            first = [TENSOR_SIZE[0], str(ranks), *first]
        if self.model is not None:
            length = 0 if own[0].startswith("-") else 1
            return [*own[:length], *first, *own[length:], *last]
        named = ["--model"] * (self.program[-1] in _API_SERVERS) + [model]
        rest = (word for at, word in enumerate(own) if word != model or _is_a_value(own, at))
        return [*named, *first, *rest, *last]


def flag_value(words: Sequence[str], *flags: str) -> str | None:
    """The last that one of the flags is given. "" if it is given with none."""
    found = None
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if _flag_name(word) in flags:
            _, equals, value = word.partition("=")
            found = value if equals else "" if following.startswith("-") else following
    return found


def _flag_name(word: str) -> str:
    return word.partition("=")[0].replace("_", "-").partition(".")[0]


def _is_a_value(words: Sequence[str], at: int) -> bool:
    """Whether a model's name there is a flag's value, and not the model written after the flags."""
    flag = max(number for number in range(at) if words[number].startswith("-"))
    name = "" if "=" in words[flag] else _flag_name(words[flag])
    return name == _NAMING_SEVERAL or (flag == at - 1 and bool(_MAY_NAME_A_MODEL.search(name)))
