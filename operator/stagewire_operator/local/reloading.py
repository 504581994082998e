"""`stagewire run --reload`: noticing edits to the programs and to the manifest."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path

import watchfiles

from stagewire_operator.api import InvalidSpec
from stagewire_operator.local.manifest import Manifest
from stagewire_operator.local.process import say

_POLL_MILLISECONDS = 1000
_LIMITS = {"watch limit": "max_user_watches", "Too many open files": "max_user_instances"}


async def edits(path: Path, manifest: Manifest) -> AsyncIterator[Manifest]:
    """After each edit, the manifest to run from then on. One that is not valid is passed over."""
    path, is_python = path.resolve(), watchfiles.PythonFilter()
    words = (word for each in manifest.containers.values() for word in each.command + each.args)
    scripts = (Path(word).resolve() for word in words if word.endswith(".py"))
    roots = {Path.cwd(), path.parent, *(each.parent for each in scripts if each.parent.is_dir())}

    def matters(change: watchfiles.Change, name: str) -> bool:
        """The filter passes over folders such as .venv, but a root may itself lie in one."""
        root = next((each for each in Path(name).parents if each in roots), Path("/"))
        return Path(name) == path or is_python(change, str(Path(name).relative_to(root)))

    async for changes in _changes(roots, matters):
        names = {Path(name) for _, name in changes}
        try:
            edited = Manifest.read(path.read_bytes()) if path in names else manifest
        except (InvalidSpec, OSError) as error:
            say("stagewire", f"{path.name} is not valid, so the last one goes on: {error}")
            edited = manifest
        if edited != manifest or names != {path}:
            say("stagewire", f"reloading, as {min(each.name for each in names)} has changed")
            yield edited


async def _changes(
    roots: set[Path], matters: Callable[[watchfiles.Change, str], bool]
) -> AsyncIterator[set[tuple[watchfiles.Change, str]]]:
    watch = partial(
        watchfiles.awatch, *roots, watch_filter=matters, poll_delay_ms=_POLL_MILLISECONDS
    )
    limit = ""
    try:  # strictly at first, as `ignore_permission_denied` also hides a lack of watches
        async for changes in watch():
            yield changes
    except (OSError, RuntimeError) as error:
        limit = next((name for words, name in _LIMITS.items() if words in str(error)), "")
    if limit:
        say("stagewire", f"out of inotify, so polling for edits; raise sysctl fs.inotify.{limit}")
    async for changes in watch(ignore_permission_denied=True, force_polling=bool(limit) or None):
        yield changes
