"""In place of `vllm serve`, taking the same arguments.

Workers register at the master address, and the head is healthy once all have. A POST to the head
then has each of a list of [stage id, method, arguments...] done by that stage's first replica.
"""

import http.server
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback

from tests.omni.callers import StageProcess, parse_arguments


def perform(stage, method, *arguments):
    try:
        return getattr(stage, method)(*arguments)
    except Exception:  # noqa: BLE001
        return traceback.format_exc()


def work(arguments, stage):
    master = arguments.omni_master_address, arguments.omni_master_port
    while True:
        try:
            head = socket.create_connection(
                master, source_address=(arguments.omni_replica_address, 0)
            )
            break
        except OSError:
            time.sleep(0.2)
    with head.makefile("w") as answers:
        print(arguments.stage_id, file=answers, flush=True)
        for line in head.makefile():
            print(json.dumps(perform(stage, *json.loads(line))), file=answers, flush=True)
    signal.pause()  # like the real one, it registers only once


def lead(arguments, stage):
    expected = sum(each.num_replicas for each in stage.deploy.stages) - 1
    listener = socket.create_server((arguments.omni_master_address, arguments.omni_master_port))
    workers = []

    def ask(stage_id, *call):
        if stage_id == arguments.stage_id:
            return perform(stage, *call)
        connection, answers = next(each[1:] for each in workers if each[0] == stage_id)
        connection.sendall(json.dumps(call).encode() + b"\n")
        return json.loads(answers.readline())

    class Api(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/health" and len(workers) >= expected else 503)
            self.end_headers()

        def do_POST(self):
            calls = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            results = json.dumps([ask(*call) for call in calls]).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(results)

        def log_message(self, *_):
            pass

    api = http.server.ThreadingHTTPServer((arguments.omni_master_address, arguments.port), Api)
    threading.Thread(target=api.serve_forever, daemon=True).start()
    while True:
        connection, _ = listener.accept()
        answers = connection.makefile()
        workers.append((int(answers.readline()), connection, answers))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    parsed = parse_arguments(sys.argv[1:])
    (work if parsed.headless else lead)(parsed, StageProcess(parsed.deploy_config, parsed.stage_id))
