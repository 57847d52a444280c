"""Stands between a reader and a block server on loopback, to stall or cut a transfer."""

import contextlib
import socket
import threading

from hloserve.runtime.kv.lease import Lease, Signer
from hloserve.runtime.kv.transfer import parse_address


class Relay:
    """Passes the server's first `limit` bytes, then waits for `resume` or `cut`."""

    def __init__(self, lease, secret, limit):
        self.stalled, self._decided, self._cut = threading.Event(), threading.Event(), False
        self.from_reader = b""
        listener = socket.create_server(("127.0.0.1", 0))
        fields = {**lease, "address": f"127.0.0.1:{listener.getsockname()[1]}"}
        del fields["signature"]
        self.lease = Lease(**fields).to_json(Signer(secret.encode()))
        arguments = listener, parse_address(lease["address"]), limit
        threading.Thread(target=self._run, args=arguments, daemon=True).start()

    def resume(self):
        self._decided.set()

    def cut(self):
        self._cut = True
        self._decided.set()

    def _run(self, listener, server_address, limit):
        with (
            listener,
            listener.accept()[0] as reader,
            socket.create_connection(server_address) as server,
            contextlib.suppress(OSError),
        ):
            reader.sendall(server.recv(4096))
            self.from_reader = reader.recv(4096)
            server.sendall(self.from_reader)
            reader.sendall(server.recv(limit, socket.MSG_WAITALL))
            self.stalled.set()
            self._decided.wait(30)
            while not self._cut and (data := server.recv(1 << 16)):
                reader.sendall(data)
