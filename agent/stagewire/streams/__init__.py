"""Ordered chunks for one request. They travel in batches, each an ordinary payload."""
