"""Finding `vllm serve` in a container's command, reading its flags, and adding ours.

args: [MODEL, --flag]                       for an image whose entrypoint is `vllm serve`
command: [tini, --, vllm, serve, MODEL]     or `python -m vllm.entrypoints.openai.api_server`
command: [sh, -c, "...; vllm serve MODEL"]  anywhere in the script
command: [/start.sh]                        any other must pass its arguments on
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stagewire_operator.api.template import Container
from stagewire_operator.integrations.base import literal

_SHELLS = {"sh", "bash", "dash", "ash", "zsh"}
_PRINTING = {"echo", "printf", "pkill", "pgrep"}
_API_SERVER = "vllm.entrypoints.openai.api_server"  # which takes its model as a flag
_SIMPLY_QUOTED = r"""'[^']*'|`[^`]*`|\\[^\n]"""
_INSIDE = rf"""(?:{_SIMPLY_QUOTED}|"(?:\\.|[^"\\])*+"|[^()])*+"""
_EXPANSION = rf"\$\({_INSIDE}(?:\({_INSIDE}\){_INSIDE})*+\)|\$\{{[^}}]*\}}"
_QUOTED = rf'{_SIMPLY_QUOTED}|"(?:\\.|{_EXPANSION}|[^"\\])*+"'
_WORD = rf"""(?:{_QUOTED}|{_EXPANSION}|[^\s'"\\;&|<>()`])++"""
_TOKEN = re.compile(
    rf"(?P<gap>[ \t\r]|\\\n|#[^\n]*|(?:\d*|&)[<>]+&?[ \t]*{_WORD})|(?P<word>{_WORD})|.", re.DOTALL
)
_VARIABLE = re.compile(r"\$(?:\((\w+)\)|\{(\w+)\}|(\w+))")
_ARGUMENTS = re.compile(r"\$\{?[@*]")


@dataclass(frozen=True)
class _Call:
    """One place that starts vLLM. Positions are between words, or in a script's characters."""

    words: list[str]  # after `serve`
    positions: list[int]  # before the first of them, and after each
    takes_model_flag: bool = False

    @property
    def model(self) -> str | None:
        """A variable may stand for flags too, as in `vllm serve $ARGS`."""
        is_first = bool(self.words) and not self.words[0].startswith("-")
        return self.words[0] if is_first else _value_of(self.words, ("--model",))

    def additions(
        self, model: str, first: Sequence[str], last: Sequence[str]
    ) -> list[tuple[int, Sequence[str]]]:
        named = ["--model"] * self.takes_model_flag + [literal(model)]
        after_model = int(bool(self.words) and not self.words[0].startswith("-"))
        start = [*(named if self.model is None else ()), *first]
        return [(self.positions[after_model], start), (self.positions[-1], last)]


class ServeCommand:
    def __init__(self, container: Container, model: str) -> None:
        self._model = model
        self._variables = {each.name: each.value for each in container.env if not each.value_from}
        command, args = container.command, container.args
        if not command and not (_find_call(args) or _script_at(args)):
            command = ["vllm"] if args[:1] == ["serve"] else ["vllm", "serve"]
        self._words, self._command_length = [*command, *args], len(command)
        self._script = _script_at(self._words)
        self._calls = list(_calls_in(self._words[self._script])) if self._script else []
        self.ignores_arguments = False  # a script that neither starts vLLM nor passes any on
        if self._script and not _ARGUMENTS.search(self._words[self._script]):
            self.ignores_arguments = not self._calls
        elif self._script and (not self._calls or any(_is_all_passed(c) for c in self._calls)):
            self._words += ["sh"] * (len(self._words) == self._script + 1)  # for $0
            self._calls, self._script = [self._wrapper_call(self._script + 2)], None
        if not self._script and not self._calls:
            self._calls = [_find_call(self._words) or self._wrapper_call(len(command))]

    @property
    def other_model(self) -> str | None:
        """The one that it names, if that is known and not the pipeline's."""
        named = (self._resolved(call.model) for call in self._calls if call.model)
        return next((name for name in named if "$" not in name and name != self._model), None)

    def value(self, *flags: str, earlier: Sequence[str] = ()) -> str | None:
        """The last that one of these is given, here or `earlier`. "" if it is given with none."""
        found = _value_of([*earlier, *(word for call in self._calls for word in call.words)], flags)
        return None if found is None else self._resolved(found)

    def with_flags(self, first: Sequence[str], last: Sequence[str]) -> tuple[list[str], list[str]]:
        """Its command and args, with the model. Its own flags win over `first`, and `last` win."""
        additions = [
            each for call in self._calls for each in call.additions(self._model, first, last)
        ]
        words = list(self._words)
        for position, added in reversed(additions):
            if self._script and added:
                script = words[self._script]
                words[self._script] = f"{script[:position]} {shlex.join(added)}{script[position:]}"
            elif not self._script:
                words[position:position] = added
        length = min([self._command_length, *(at for at, _ in additions if not self._script)])
        return words[:length], words[length:]

    def _wrapper_call(self, start: int) -> _Call:
        """A wrapper's own arguments come before the first flag, or the model."""
        words = self._words
        own = (
            at
            for at in range(start, len(words))
            if words[at][:1] == "-" or words[at] == self._model
        )
        start = next(own, len(words))
        return _Call(words[start:], list(range(start, len(words) + 1)))

    def _resolved(self, word: str) -> str:
        def value(found: re.Match[str]) -> str:
            return self._variables.get(found[1] or found[2] or found[3], found[0])

        return _VARIABLE.sub(value, word)


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _script_at(words: Sequence[str]) -> int | None:
    """Which of the words is the script of a shell's -c."""
    shell = next((at for at, word in enumerate(words) if _name(word) in _SHELLS), None)
    for at in range(shell + 1, len(words) - 1) if shell is not None else ():
        if re.fullmatch("-[a-z]*c[a-z]*", words[at]):
            rest = (n for n in range(at + 1, len(words)) if not re.fullmatch("-[-a-z]*", words[n]))
            return next(rest, None)
    return None


def _find_call(words: Sequence[str], ends: Sequence[int] | None = None) -> _Call | None:
    """`ends` has the position after each word, if these are a script's."""
    ends = range(1, len(words) + 1) if ends is None else ends
    for at in range(1, len(words)):
        program = _name(words[at - 1])
        is_serve = program in ("vllm", "vllm.entrypoints.cli.main") and words[at] == "serve"
        if is_serve or words[at] == _API_SERVER:
            return _Call(list(words[at + 1 :]), list(ends[at:]), takes_model_flag=not is_serve)
    return None


def _calls_in(script: str) -> Iterator[_Call]:
    words: list[str] = []
    ends: list[int] = []
    for token in _TOKEN.finditer(f"{script}\n"):
        if token["word"]:
            words.append(re.sub(r"""\\(.)|["']""", r"\1", token["word"]))
            ends.append(token.end())
        elif not token["gap"]:  # the end of a simple command
            if _PRINTING.isdisjoint(words) and (call := _find_call(words, ends)):
                yield call
            words, ends = [], []


def _is_all_passed(call: _Call) -> bool:
    """As in `vllm serve "$@"`, where the model too is among the script's arguments."""
    return bool(call.words and _ARGUMENTS.match(call.words[0]))


def _value_of(words: Sequence[str], flags: Sequence[str]) -> str | None:
    found = None
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if name.replace("_", "-").partition(".")[0] in flags:
            found = value if equals else "" if following.startswith("-") else following
    return found
