"""GET /search?q=... answers with the best passages, and with the shards that it lacks."""

import os

import uvicorn
from fastapi import FastAPI, HTTPException

import stagewire

TIME_LIMIT = 5

app, caller = FastAPI(), stagewire.AsyncCaller()


@app.get("/search")
async def search(q: str):
    try:
        result = await (await caller.submit(q, timeout=TIME_LIMIT)).result()
    except stagewire.Timeout as error:
        raise HTTPException(504, str(error)) from None
    return result.value | {"missing": [replica for _, replica in result.missing]}


uvicorn.run(app, host=os.environ["STAGEWIRE_HOST"], port=int(os.environ["STAGEWIRE_PORT_HTTP"]))
