"""Answers one prompt, given as arguments or in PROMPT. With neither, it serves HTTP POSTs."""

import json
import os
import sys
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from model import MAX_PROMPT_TOKENS, load_tokenizer

import stagewire

tokenizer = load_tokenizer()
wire = stagewire.connect()


def answer(text):
    messages = [{"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    if len(prompt) > MAX_PROMPT_TOKENS:
        raise ValueError(f"the prompt has {len(prompt)} tokens, and may have {MAX_PROMPT_TOKENS}")
    request = uuid.uuid4().hex
    wire.offer("prefill", request, prompt)  # to whichever replica is free first
    tokens = wire.get("decode", request, timeout=300)  # the reply comes back by key
    return {"text": tokenizer.decode(tokens, skip_special_tokens=True), "tokens": tokens}


class Handler(BaseHTTPRequestHandler):
    def read_body(self):
        if "Content-Length" in self.headers:
            return self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Transfer-Encoding"] != "chunked":
            raise ValueError("send the prompt as the request's body")
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:size]
        self.rfile.readline()
        return body

    def do_POST(self):
        try:
            status, reply = 200, answer(self.read_body().decode())
        except ValueError as error:
            status, reply = 400, {"error": str(error)}
        except stagewire.StagewireError as error:
            status, reply = 503, {"error": str(error)}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode() + b"\n")


if text := " ".join(sys.argv[1:]) or os.environ.get("PROMPT"):
    print(answer(text)["text"])
else:
    address = os.environ["STAGEWIRE_HOST"], int(os.environ["STAGEWIRE_PORT_HTTP"])
    ThreadingHTTPServer(address, Handler).serve_forever()
