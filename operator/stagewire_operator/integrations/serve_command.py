"""Reading `vllm serve` and its flags in a container's command, as far as that shows them.

    args: [MODEL, --flag]                       for an image whose entrypoint is `vllm serve`
    command: [tini, --, vllm, serve, MODEL]     or `python -m vllm.entrypoints.openai.api_server`
    command: [sh, -c, "...; vllm serve MODEL"]  anywhere in the script
    command: [/start.sh, --flag]                which is taken to pass its flags on

What is read here serves for checks and for sizing. A script is never rewritten.
"""

import re
from collections.abc import Iterator, Sequence

from stagewire.protocol.vllm import ServeCall, flag_value
from stagewire_operator.api.template import Container

_SHELL = re.compile(r"(.*/)?(ba|da|a|z)?sh")
_PRINTING = {"echo", "printf", "pkill", "pgrep"}
_SIMPLY_QUOTED = r"""'[^']*'|`[^`]*`|\\[^\n]"""
_INSIDE = rf"""(?:{_SIMPLY_QUOTED}|"(?:\\.|[^"\\])*+"|[^()])*+"""
_EXPANSION = rf"\$\({_INSIDE}(?:\({_INSIDE}\){_INSIDE})*+\)|\$\{{[^}}]*\}}"
_QUOTED = rf'{_SIMPLY_QUOTED}|"(?:\\.|{_EXPANSION}|[^"\\])*+"'
_WORD = rf"""(?:{_QUOTED}|{_EXPANSION}|[^\s'"\\;&|<>()`])++"""
_TOKEN = re.compile(
    rf"(?P<gap>[ \t\r]|\\\n|#[^\n]*|(?:\d*|&)[<>]+&?[ \t]*{_WORD})|(?P<word>{_WORD})|.", re.DOTALL
)
_VARIABLE = re.compile(r"\$(?:\((\w+)\)|\{(\w+)\}|(\w+))")
_NEW_PATH = re.compile(r"\bunset\s+PYTHONPATH\b|\bexport\s+PYTHONPATH=(?!\S*PYTHONPATH)")
_DEEPEST = 3  # of scripts within scripts


class ServeCommand:
    def __init__(self, container: Container) -> None:
        self.variables = {each.name: each.value for each in container.env if not each.value_from}
        command, self.args = container.command, container.args
        if not command and not (ServeCall.find(self.args) or _script_in(self.args)):
            command = ["vllm"] if self.args[:1] == ["serve"] else ["vllm", "serve"]
        self.command, words = command, [*command, *self.args]
        script = _script_in(words)
        self.replaces_path = bool(_NEW_PATH.search(script))
        # The call itself, if the container's words are all its arguments, with nothing to expand.
        call = ServeCall.find(words)
        self.plain = call if call and not script and "$" not in "".join(call.arguments) else None
        self._calls = list(self._calls_in([self._expanded(word) for word in words], _DEEPEST))
        self._flags = [word for call in self._calls for word in call.arguments]
        if not self._calls or script:  # a wrapper's own arguments, which may be passed on
            self._flags += map(
                self._expanded, words[words.index(script) + 1 :] if script else words
            )

    @property
    def models(self) -> list[str]:
        """Those that it is known to name."""
        named = (call.model for call in self._calls)
        return [model for model in named if model and not re.search("[$`]", model)]

    def value(self, *flags: str, earlier: Sequence[str] = ()) -> str | None:
        """The last that one of these is given, here or `earlier`. "" if it is given with none."""
        return flag_value([*earlier, *self._flags], *flags)

    def _calls_in(self, words: list[str], depth: int) -> Iterator[ServeCall]:
        if call := ServeCall.find(words):
            if _PRINTING.isdisjoint(call.program):
                yield call
        elif depth:
            evaluated = " ".join(words[1:]) if words[:1] == ["eval"] else ""
            for command in self._commands_of(evaluated or _script_in(words)):
                yield from self._calls_in(command, depth - 1)

    def _commands_of(self, script: str) -> Iterator[list[str]]:
        """The words of each simple command. A variable outside quotes may stand for several."""
        words: list[str] = []
        for token in _TOKEN.finditer(f"{script}\n"):
            if word := token["word"]:
                bare = self._expanded(re.sub(r"""\\(.)|["']""", r"\1", word))
                words += bare.split() if _VARIABLE.fullmatch(word) else [bare]
            elif words and not token["gap"]:
                yield words
                words = []

    def _expanded(self, word: str) -> str:
        def value(found: re.Match[str]) -> str:
            return self.variables.get(found[1] or found[2] or found[3], found[0])

        return word if re.search(r"\s", word) else _VARIABLE.sub(value, word)


def _script_in(words: Sequence[str]) -> str:
    """That of a shell's -c, if the words have one."""
    shell = next((at for at, word in enumerate(words) if _SHELL.fullmatch(word)), len(words))
    for at in range(shell + 1, len(words)):
        if re.fullmatch("-[a-z]*c[a-z]*", words[at]):
            return next((w for w in words[at + 1 :] if not re.fullmatch("-[-a-z]*", w)), "")
    return ""
