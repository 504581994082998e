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
_SIMPLY_QUOTED = r"""'[^']*'|`[^`]*`|\\[^\n]"""
_INSIDE = rf"""(?:{_SIMPLY_QUOTED}|"(?:\\.|[^"\\])*+"|[^()])*+"""
_EXPANSION = rf"\$\({_INSIDE}(?:\({_INSIDE}\){_INSIDE})*+\)|\$\{{[^}}]*\}}"
_QUOTED = rf'{_SIMPLY_QUOTED}|"(?:\\.|{_EXPANSION}|[^"\\])*+"'
_WORD = rf"""(?:{_QUOTED}|{_EXPANSION}|[^\s'"\\;&|<>()`])++"""
_TOKEN = re.compile(
    rf"(?P<gap>[ \t\r]|\\\n|#[^\n]*|(?:\d*|&)[<>]+&?[ \t]*{_WORD})|(?P<word>{_WORD})|.", re.DOTALL
)
_VARIABLE = re.compile(r"\$(?:\((\w+)\)|\{(\w+)\}|(\w+))")
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
# What may stand before `vllm serve` in a script. After anything else, it may be only text.
_LEADING = re.compile(
    r"exec|env|then|else|do|nohup|time|uv|run|\{|-.*|\w+=.*|(.*/)?(vllm|python)[-\w.]*|serve"
)
_OWN_ARGUMENTS = re.compile(r"\$\{?[@*]")
_DEEPEST = 3  # of scripts within scripts


class ServeCommand:
    def __init__(self, container: Container) -> None:
        self._variables = {each.name: each.value for each in container.env if not each.value_from}
        self.command, self.args = container.command or _entrypoint(container.args), container.args
        words = [*self.command, *self.args]
        script, call = _script_in(words), ServeCall.find(words)
        # The call itself, if the container's words are all its arguments, with nothing to expand.
        self.plain = call if call and not script and "$" not in "".join(call.arguments) else None
        self.environment = dict(self._variables)  # with what a script sets for vLLM
        expanded = [self._expanded(word) for word in words]
        direct = ServeCall.find(expanded)
        self._calls = [direct] if direct else list(self._calls_in(script, _DEEPEST))
        self._flags = [word for call in self._calls for word in call.arguments]
        if not direct:  # a wrapper's own arguments, which may be passed on
            self._flags += expanded[words.index(script) + 1 :] if script else expanded
        given = [each.value for each in container.env if each.name == "PYTHONPATH"]
        path = self.environment.get("PYTHONPATH")
        self.replaces_path = path not in (None, *given) and "PYTHONPATH" not in str(path)
        # A call to which more arguments can be added, and will reach vLLM or some other program.
        named = (each.model for each in self._calls if each.model)
        is_named = self.models or any(not _OWN_ARGUMENTS.match(model) for model in named)
        passes_on = script in self.command and _OWN_ARGUMENTS.search(script) and not is_named
        is_open = passes_on or not script
        self.open_ended = call or (ServeCall(self.command, self.args) if is_open else None)

    @property
    def is_opaque(self) -> bool:
        """Whether it is a script in the image, or anything else that shows no `vllm serve`."""
        return not self._calls

    @property
    def models(self) -> list[str]:
        """Those that it is known to name."""
        named = [*(call.model for call in self._calls), self.value("--model")]
        return [model for model in named if model and not re.search("[$`]", model)]

    def value(self, *flags: str, earlier: Sequence[str] = ()) -> str | None:
        """The last that one of these is given, here or `earlier`. "" if it is given with none."""
        return flag_value([*earlier, *self._flags], *flags)

    def _calls_in(self, script: str, depth: int) -> Iterator[ServeCall]:
        for words in self._commands_of(script):
            call = ServeCall.find(words)
            if call and all(map(_LEADING.fullmatch, call.program)):
                self._assign(call.program)
                yield call
            elif words[0] == "export" or all(map(_ASSIGNMENT.fullmatch, words)):
                self._assign(words)
            elif depth:
                inner = " ".join(words[1:]) if words[0] == "eval" else _script_in(words)
                yield from self._calls_in(inner, depth - 1)

    def _assign(self, words: Sequence[str]) -> None:
        for found in filter(None, map(_ASSIGNMENT.fullmatch, words)):
            self.environment[found[1]] = found[2]
            self._variables.pop(found[1], None)  # as this may be in a branch that is not taken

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
            name = found[1] or found[2] or found[3]
            return found[0] if name == "PYTHONPATH" else self._variables.get(name, found[0])

        return word if re.search(r"\s", word) else _VARIABLE.sub(value, word)


def _entrypoint(args: Sequence[str]) -> list[str]:
    """What an image's must be, for these arguments to make sense."""
    if ServeCall.find(args) or _script_in(args):
        return ["python3"] if args[0].startswith("-") else []
    return ["vllm"] if args[:1] == ["serve"] else ["vllm", "serve"]


def _script_in(words: Sequence[str]) -> str:
    """That of a shell's -c, if the words have one."""
    shell = next((at for at, word in enumerate(words) if _SHELL.fullmatch(word)), len(words))
    for at in range(shell + 1, len(words)):
        if re.fullmatch("-[a-z]*c[a-z]*", words[at]):
            return next((w for w in words[at + 1 :] if not re.fullmatch("-[-a-z]*", w)), "")
    return ""
