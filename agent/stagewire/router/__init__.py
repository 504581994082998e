"""Runs vllm-router, and keeps its workers current from this pod's routes. No request passes here.

    python -m stagewire.router [vllm-router's arguments]

Workers are registered through its ZeroMQ discovery, the only way that takes a port for each. It
forgets one about 5 s after the last registration. See `workers` for the drain, and `helper` for
what that mode lacks.
"""
