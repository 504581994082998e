"""Counts the files, calls and messages that one payload and one request cross."""
