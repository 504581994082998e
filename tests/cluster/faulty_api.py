"""A proxy for the API server that misbehaves as told. It runs beside the operator, in its pod."""

import asyncio
import collections
import ssl
from pathlib import Path

import aiohttp
from aiohttp import web

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
WATCH_LIMIT = 1 << 22
state = {"fault": "", "count": collections.Counter(), "lists": {}, "watches": set()}


async def control(request):
    """Sets the fault, ends the watches if they could show it, and tells how often each was met."""
    if "set" in request.query:
        state["fault"] = request.query["set"]
        for watch in state["watches"] if state["fault"] in ("410", "outage") else ():
            watch.cancel()
    return web.json_response(state["count"])


async def forward(request):
    fault, watching = state["fault"], "watch" in request.query
    lists_pods = request.path.endswith("/pods") and "=" in request.query.get("labelSelector", "")
    applies = {
        "409": request.method != "GET" and "/leases" not in request.path,
        "410": watching,
        "stale": request.method == "GET" and request.path_qs in state["lists"],
        "drop": False,
    }.get(fault, bool(fault))
    if applies and (fault == "outage" or (state["count"]["turns"] + 1) % 3):
        state["count"].update([fault, "turns"])
        return misbehave(request, fault)
    state["count"]["turns"] += applies

    headers = {
        name: request.headers[name]
        for name in ("Accept", "Content-Type")
        if name in request.headers
    }
    headers["Authorization"] = f"Bearer {(ACCOUNT / 'token').read_text()}"
    url = f"https://kubernetes.default.svc{request.raw_path}"
    body = await request.read() or None
    async with request.app["api"].request(
        request.method, url, headers=headers, data=body
    ) as answer:
        if watching:
            return await relay(request, answer)
        data = await answer.read()
        if request.method == "GET" and lists_pods:
            state["lists"].setdefault(request.path_qs, data)
        return web.Response(body=data, status=answer.status, content_type="application/json")


def misbehave(request, fault):
    if fault == "outage":
        request.transport.abort()
        return web.Response()
    if fault == "stale":
        return web.Response(body=state["lists"][request.path_qs], content_type="application/json")
    status = {"kind": "Status", "apiVersion": "v1", "code": int(fault), "message": "injected"}
    if fault == "410":
        return web.json_response({"type": "ERROR", "object": status})
    return web.json_response(status, status=int(fault), headers={"Retry-After": "1"})


async def relay(request, answer):
    response = web.StreamResponse(status=answer.status)
    await response.prepare(request)
    state["watches"].add(task := asyncio.current_task())
    try:
        async for event in answer.content:
            if state["fault"] == "drop" and request.path.endswith("/pods"):
                state["count"]["drop"] += 1
            else:
                await response.write(event)
    finally:
        state["watches"].discard(task)
    return response


async def application():
    trust = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
    app = web.Application()
    app["api"] = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=trust),
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=WATCH_LIMIT,
    )
    app.add_routes([web.get("/fault", control), web.route("*", "/{path:.*}", forward)])
    return app


if __name__ == "__main__":
    web.run_app(application(), port=8001, handler_cancellation=True, shutdown_timeout=1)
