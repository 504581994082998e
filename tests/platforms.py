"""Runs a function as on macOS or Windows: python platforms.py PLATFORM MODULE:NAME ARGUMENT...

Our modules see that platform's standard library, and only the packages that pip installs there.
Other modules see the real one, which they need in order to work here.
"""

import builtins
import ctypes
import importlib
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
# The modules that each lacks, and of the others the names, as in typeshed.
_NO_MODULES = {"darwin": (), "win32": ("fcntl", "grp", "pty", "pwd", "resource", "termios", "tty")}
_LINUX_ONLY = {
    "fcntl": "F_OFD_.*|F_.ETPIPE_SZ|F_.*SEAL.*",
    "mmap": "MAP_POPULATE|MADV_HUGEPAGE",
    "os": "posix_fa.*|memfd_create|eventfd.*|sched_.etaffinity|pidfd_open|pipe2|O_TMPFILE|splice",
    "resource": "prlimit",
    "select": "epoll|EPOLL.*",
    "socket": "SO_PEERCRED|TCP_(CORK|QUICKACK|INFO|KEEPIDLE|USER_TIMEOUT|CONGESTION)|MSG_MORE",
}
_UNIX_ONLY = {
    "mmap": "MAP_.*|PROT_.*|MADV_.*",
    "os": "fork|register_at_fork|get.*[ug]id|killpg|setsid|mkfifo|statvfs|uname|O_NONBLOCK|sysconf",
    "select": "poll|POLL.*",
    "signal": "SIG(HUP|KILL|USR.|PIPE|ALRM|CHLD|QUIT|STOP)|alarm|pause|pthread_.*",
    "socket": "AF_UNIX|SCM_RIGHTS|MSG_DONTWAIT|send_fds|recv_fds",
}
_NOT_IN_MACOS_LIBC = "prctl|memfd_create|pthread_spin_.*|unshare|setns|mallopt"


def requirements(platform):
    """The names of the packages that pip installs with ours."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    found = map(Requirement, project["dependencies"])
    return {r.name for r in found if not r.marker or r.marker.evaluate({"sys_platform": platform})}


class _Without:
    def __init__(self, real, pattern, **replaced):
        vars(self).update(replaced, _real=real, _pattern=pattern)

    def __getattr__(self, name):
        if re.fullmatch(self._pattern, name):
            raise AttributeError(f"{self._real!r} has no {name} on this platform")
        return getattr(self._real, name)


def pretend(platform):
    real_import, installed = builtins.__import__, requirements(platform)
    distributions = packages_distributions()

    def load_library(name, **options):
        if platform == "win32":
            raise TypeError("LoadLibrary() argument 1 must be str, not None")
        return _Without(ctypes.CDLL(name, **options), _NOT_IN_MACOS_LIBC)

    replaced = {
        "sys": {"platform": platform},
        "ctypes": {"CDLL": load_library, "PyDLL": load_library},
    }

    def is_there(top):
        if top in sys.stdlib_module_names:
            return top not in _NO_MODULES[platform]
        return (ROOT / top).is_dir() or bool(
            top.startswith("stagewire") or installed & {*map(str.lower, distributions.get(top, ()))}
        )

    def import_for_us(name, globals=None, locals=None, fromlist=(), level=0):
        importer = (globals or {}).get("__name__", "")
        if not re.match(r"stagewire|dev\b", importer):
            return real_import(name, globals, locals, fromlist, level)
        if not is_there(top := name.partition(".")[0]):
            raise ModuleNotFoundError(f"{importer} imports {top}, which this platform lacks")
        module = real_import(name, globals, locals, fromlist, level)
        tables = [_LINUX_ONLY, _UNIX_ONLY] if platform == "win32" else [_LINUX_ONLY]
        lacking = "|".join(table[name] for table in tables if name in table)
        if lacking or name in replaced:
            return _Without(module, lacking, **replaced.get(name, {}))
        return module

    builtins.__import__ = import_for_us
    if platform == "win32":
        sys.stdout.reconfigure(encoding="cp1252", errors="strict")  # as for a pipe


if __name__ == "__main__":
    _, platform, *sys.argv = sys.argv
    sys.path[0] = str(ROOT)
    pretend(platform)
    module, _, name = sys.argv[0].partition(":")
    getattr(importlib.import_module(module), name)()
