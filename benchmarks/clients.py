"""What other hosts' traffic costs through requests and urllib, while Sume's is protected."""

import socket
import threading
import urllib.request
from contextlib import contextmanager
from functools import partial

import requests

import sume_transport

from .processes import in_fresh_process
from .report import ratio_row
from .timing import compare, timer

MOST_FOR_A_SESSION = 1.1  # times the bare cost
MOST_FOR_URLLIB = 1.15
HEADERS = {"authorization": "Bearer for-another-service"}
REPLY = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}"


def measure(_folder):
    with quickest_server() as url:
        for name, sides in {
            "an enabled session, against a plain one": enabled_session,
            "a session under install(), against the same without it": installed_session,
            "urllib under install(), against the same without it": installed_urllib,
        }.items():
            most = MOST_FOR_URLLIB if sides is installed_urllib else MOST_FOR_A_SESSION
            row = f"A POST to another host, on loopback: {name}"
            yield ratio_row(row, in_fresh_process(sides, url), most)


def enabled_session(url):
    sessions = sume_transport.enable(session(), journal="memory"), session()
    return compare(*(timer(partial(each.post, url), 10) for each in sessions), rounds=300)


def installed_session(url):
    return with_and_without_install(partial(session().post, url))


def installed_urllib(url):
    def post():
        with urllib.request.urlopen(urllib.request.Request(url, b"", HEADERS)) as response:
            response.read()

    return with_and_without_install(post)


def with_and_without_install(call):
    def side(installed):
        sume_transport.install(journal="memory") if installed else sume_transport.uninstall()
        for _ in range(20):  # Python specializes its code afresh after a class has changed
            call()
        return timer(call, 20)()

    return compare(partial(side, True), partial(side, False), rounds=100)


def session():
    made = requests.Session()
    made.headers.update(HEADERS)
    made.trust_env = False  # reading the environment would pad both sides
    return made


@contextmanager
def quickest_server():
    """It parses nothing, so that the client's own work is most of what is timed."""

    def answer(connection):
        with connection:
            while connection.recv(65536):
                connection.sendall(REPLY)

    def accept():
        while True:
            connection, _ = listener.accept()
            if stopping.is_set():
                connection.close()
                return
            if b"Connection: close" in connection.recv(65536, socket.MSG_PEEK):
                answer(connection)  # urllib's one request, which a new thread would slow
            else:
                threading.Thread(target=answer, args=[connection], daemon=True).start()

    stopping = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        accepting = threading.Thread(target=accept, daemon=True)
        accepting.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v2/items/42"
        finally:
            stopping.set()
            socket.create_connection(listener.getsockname()).close()
            accepting.join()
