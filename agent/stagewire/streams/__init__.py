"""Ordered chunks under one key. They travel in batches, each an ordinary payload.

A reader finds the first batch by the key, and learns from its header which pod to ask for the rest.
"""
