"""The whole model in one stage, which batches the decode steps of all its requests."""

import asyncio
from contextlib import aclosing

from engine import Engine
from model import MAX_NEW_TOKENS, load_model

import stagewire

engine = Engine(load_model())


async def generate(request):
    count = len(request.delivered)  # more than 0 if another replica began this answer
    async with aclosing(engine.generate(request.payload + request.delivered)) as tokens:
        async for token in tokens:
            if token == engine.model.config.eos_token_id or count == MAX_NEW_TOKENS:
                return
            count += 1
            yield token


async def main():
    stepping = asyncio.create_task(engine.run())
    await stagewire.Stage(generate, concurrency=32).serve()
    stepping.cancel()


asyncio.run(main())
