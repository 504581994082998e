"""A double of Yuanrong's binding that copies host memory over TCP, and keeps its rules."""

import ctypes
import re
import socket
import socketserver
import struct
import threading

_ASK = struct.Struct("<QQ")


class Result:
    def __init__(self, code=0, message=""):
        self._code, self._message = code, message

    def is_error(self):
        return self._code != 0

    def get_code(self):
        return self._code

    def to_string(self):
        return f"code={self._code}, msg={self._message}"


class TransferEngine:
    def __init__(self):
        self._regions, self._reading, self._server = {}, set(), None

    def initialize(self, local_hostname, protocol, device_name):
        host, _, port = local_hostname.rpartition(":")
        if not int(port) or not re.fullmatch(r"npu:\d+", device_name):
            return Result(2, "invalid")
        try:
            self._server = socketserver.ThreadingTCPServer((host, int(port)), self._serve)
        except OSError:
            return Result(5, "bind failed")
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return Result()

    def finalize(self):
        assert not self._reading, "a read is in progress"
        self._regions.clear()
        self._server.shutdown()
        self._server.server_close()
        return Result()

    def get_rpc_port(self):
        return self._server.server_address[1]

    def register_memory(self, buffer_addr_regisrterch, length):
        self._regions[buffer_addr_regisrterch] = length
        return Result()

    def batch_transfer_sync_read(self, target_hostname, buffers, peer_buffer_addresses, lengths):
        assert target_hostname not in self._reading, "reads from one peer overlap"
        assert all(map(self._holds, buffers, lengths)), "a target is not registered"
        self._reading.add(target_hostname)
        try:
            with socket.create_connection(tuple(target_hostname.rsplit(":", 1)), 10) as peer:
                answers = peer.makefile("rb")
                for here, there, size in zip(buffers, peer_buffer_addresses, lengths, strict=True):
                    peer.sendall(_ASK.pack(there, size))
                    if answers.readinto((ctypes.c_char * size).from_address(here)) != size:
                        return Result(3, "not found")
        except OSError as error:
            return Result(5, str(error))
        finally:
            self._reading.remove(target_hostname)
        return Result()

    def _holds(self, address, size):
        return size > 0 and any(at <= address <= at + n - size for at, n in self._regions.items())

    def _serve(self, connection, *_):
        while ask := connection.recv(_ASK.size, socket.MSG_WAITALL):
            if not self._holds(*(span := _ASK.unpack(ask))):
                return
            connection.sendall((ctypes.c_char * span[1]).from_address(span[0]))
