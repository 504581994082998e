"""toy_client.py URL COUNT [TOKENS] prints for each request "ok" if its audio spells its text."""

import array
import base64
import io
import json
import os
import sys
import urllib.request
import wave

from tokenizers import Tokenizer

COUNTRIES = "France", "Italy", "Japan", "Peru"


def post(url, question, **options):
    messages = [{"role": "user", "content": question}]
    body = {"modalities": ["text", "audio"], "messages": messages, **options}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
    return urllib.request.urlopen(request, timeout=120)


def verdict(url, question, tokenizer, **options):
    messages = [each["message"] for each in json.load(post(url, question, **options))["choices"]]
    text = next(each["content"] for each in messages if each.get("content"))
    audio = next(each["audio"]["data"] for each in messages if each.get("audio"))
    with wave.open(io.BytesIO(base64.b64decode(audio))) as sound:
        heard = array.array("h", sound.readframes(sound.getnframes()))[120::240]
    said = tokenizer.encode(text).ids  # without the token that ends it
    is_alike = all(abs(sample - token / 2) <= 1 for sample, token in zip(heard, said, strict=False))
    return "ok" if is_alike and len(heard) - len(said) in (0, 1) else f"{said} sounded as {heard}"


if __name__ == "__main__":
    tokenizer = Tokenizer.from_file(f"{os.environ['HF_HUB_CACHE']}/model/tokenizer.json")
    options = {"max_tokens": int(sys.argv[3])} if sys.argv[3:] else {}
    for number in range(int(sys.argv[2])):
        question = f"What is the capital of {COUNTRIES[number % len(COUNTRIES)]}?"
        try:
            print(verdict(sys.argv[1], question, tokenizer, **options), flush=True)
        except OSError as error:
            print(repr(error), flush=True)
