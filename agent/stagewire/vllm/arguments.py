"""Completing the arguments of `vllm serve`, in its own process and before it reads them.

Only there are they known, if a script or a variable gives them. The injected `sitecustomize` calls
this, in a pod of `spec.vllm` or `spec.vllmOmni`.
"""

import os
import sys

from stagewire.protocol import vllm


def complete(program: str) -> None:
    """`program` is the script or the module that this process is to run."""
    if (call := vllm.ServeCall.find([program, *sys.argv[1:]])) is None:
        return
    first, last = (
        os.environ[name].split(vllm.SEPARATOR) if os.environ.get(name) else []
        for name in (vllm.FIRST_VARIABLE, vllm.LAST_VARIABLE)
    )
    is_omni = "--omni" in (*first, *call.arguments)
    if is_omni and {*first, *last} <= {*call.arguments}:  # a wrapper has passed them on
        call = _without_second_model(call, [os.environ[vllm.MODEL_VARIABLE], *first])
        first = []
    ranks = 1 if is_omni else int(os.environ["STAGEWIRE_RANKS"])  # its deploy config has them
    arguments = call.completed(os.environ[vllm.MODEL_VARIABLE], ranks, first, last)
    is_ipv6 = ":" in os.environ.get("STAGEWIRE_HOST", "")
    if is_ipv6 and vllm.flag_value(arguments, "--host") in (None, "0.0.0.0"):
        arguments += ["--host", "::"]
    if ":" in (master := vllm.flag_value(arguments, "--omni-master-address") or ""):
        arguments += ["--omni-master-address", f"[{master}]"]  # it is put in URLs as it is
    sys.argv[len(call.program) :] = arguments


def _without_second_model(call: vllm.ServeCall, given: list[str]) -> vllm.ServeCall:
    """The operator gave a wrapper these words, the model first. It may have put its own before."""
    words = call.arguments
    found = [at for at in range(1, len(words)) if words[at : at + len(given)] == given]
    if not (found and given[1:]) or words[found[0] - 1] == "--model":
        return call
    return call._replace(arguments=[*words[: found[0]], *words[found[0] + 1 :]])
