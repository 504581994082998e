"""Answers one prompt, given as arguments or in PROMPT. With neither, it serves HTTP POSTs."""

import asyncio
import os
import sys

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from model import MAX_PROMPT_TOKENS, load_tokenizer

import stagewire

app, tokenizer = FastAPI(), load_tokenizer()
caller = stagewire.AsyncCaller(max_requests=64)


async def submit(text):
    messages = [{"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    if len(prompt) > MAX_PROMPT_TOKENS:
        raise HTTPException(400, f"the prompt has {len(prompt)} tokens, of {MAX_PROMPT_TOKENS}")
    return await caller.submit(prompt, wait=10, resume=True)


async def words(call):
    tokens, said = [], ""
    async for result in call:
        tokens.append(result.value)
        text = tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")  # half a letter
        yield text[len(said) :]
        said = text
    yield "\n"


@app.post("/")
async def chat(request: Request):
    try:
        call = await submit((await request.body()).decode(errors="replace"))
    except stagewire.StagewireError as error:
        raise HTTPException(503, str(error)) from None
    return StreamingResponse(words(call), media_type="text/plain")


async def say(text):
    async for piece in words(await submit(text)):
        print(piece, end="", flush=True)


if text := " ".join(sys.argv[1:]) or os.environ.get("PROMPT"):
    asyncio.run(say(text))
else:
    uvicorn.run(app, host=os.environ["STAGEWIRE_HOST"], port=int(os.environ["STAGEWIRE_PORT_HTTP"]))
