"""Byte counts, written as Kubernetes writes them."""

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def format_size(size: int) -> str:
    """A quantity of at least `size`, and less than 2% over: '64Mi', '1500Ki', '17'."""
    for suffix, unit in (("Gi", GiB), ("Mi", MiB), ("Ki", KiB)):
        if size >= 64 * unit or (size and size % unit == 0):
            return f"{round_up(size, unit) // unit}{suffix}"
    return str(size)
