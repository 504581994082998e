"""The commands' standard output."""

import io
import sys


def write_any_text() -> None:
    """Write UTF-8. On Windows a pipe or a file gets a code page, which lacks most characters."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
