"""POST /jobs/ID streams a job's progress, and then its picture. DELETE cancels it anywhere."""

import asyncio
import base64
import io
import json
import os

import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from job import Job

import stagewire

app, caller = FastAPI(), stagewire.AsyncCaller()


async def run(id, job, events):
    try:
        call = await caller.submit(job, id=id, on_progress=lambda p: events.put(("progress", p)))
        (await call.result()).value.save(png := io.BytesIO(), "PNG")
        await events.put(("image", base64.b64encode(png.getvalue()).decode()))
    except stagewire.RequestFailed as error:
        status = 400 if error.type == "RequestFailed" else 500  # a refusal, or a crash
        await events.put(("error", {"status": status, "message": str(error), **error.details}))
    except stagewire.StagewireError as error:
        status = 409 if isinstance(error, stagewire.StreamAborted) else 503  # cancelled, or late
        await events.put(("error", {"status": status, "message": str(error)}))


@app.post("/jobs/{id}")
async def create(id: str, job: Job):
    running = asyncio.create_task(run(id, job, events := asyncio.Queue()))
    kind, data = await events.get()
    if kind == "error":
        raise HTTPException(data["status"], data)

    async def stream(kind, data):
        try:
            while True:
                yield f"event: {kind}\ndata: {json.dumps(data)}\n\n"
                if kind != "progress":
                    return
                kind, data = await events.get()
        finally:
            running.cancel()  # if the client has hung up, this stops every stage

    return StreamingResponse(stream(kind, data), media_type="text/event-stream")


@app.delete("/jobs/{id}", status_code=204)
async def delete(id: str):
    await caller.cancel(id)


uvicorn.run(app, host=os.environ["STAGEWIRE_HOST"], port=int(os.environ["STAGEWIRE_PORT_HTTP"]))
