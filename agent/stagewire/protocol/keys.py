"""Keys that users never write: of a stream's batches, of an offer asked for by name, of a request.

Each has the user's own key inside it, after or before a character that is reserved in Unicode.
"""

MARK = "\uffff"
ALLOWANCE = 80  # how much longer these are than the user's key
REPLICA_EDGE = "~replica"  # in place of a stage's name: between the pods of one replica

_BATCH, OFFER = f"{MARK}b", f"{MARK}o"
QUEUES = f"{MARK}qempty", f"{MARK}qleads"  # puts under these keys do not replace each other


def batch_key(key: str, stream: int, number: int) -> str:
    """A reader finds the first by the key alone, and learns from it how to name the others."""
    return f"{_BATCH}{key}{MARK}{stream:x}.{number}" if number else _BATCH + key


def offer_key(key: str) -> str:
    """With which `get` claims one offer, out of turn."""
    return OFFER + key


def request_key(id_: str, nonce: str) -> str:
    """Two callers may use one id, and must not get each other's results."""
    return f"{id_}{MARK}{nonce}"


def branch_key(key: str, branch: int) -> str:
    """For a request's stream, as two of its branches can take one edge."""
    return f"{key}{MARK}{branch:x}" if branch else key


def plain(key: str) -> str:
    """As the user knows it."""
    return (key[2:] if key.startswith(MARK) else key).partition(MARK)[0]
