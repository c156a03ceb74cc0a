"""A loopback proxy that makes a server seem far away."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress


@contextmanager
def delayed(port, seconds):
    """Gives a port that leads to this one, and holds each reply back for so many seconds."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as server:
                threading.Thread(target=_copy, args=(self.request, server, 0), daemon=True).start()
                _copy(server, self.request, seconds)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()


def _copy(source, sink, seconds):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 20):
            time.sleep(seconds)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
