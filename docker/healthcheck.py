"""Exits 0 when the gateway is ready. A flag, a variable or a file may have set its address."""

import itertools
import socket
import ssl
import sys
from http.client import HTTPException, HTTPResponse

import psutil
from entrypoint import PID_FILE

LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def listeners(pid: int) -> list[tuple[int, str | tuple[str, int]]]:
    sockets = psutil.Process(pid).net_connections("all")
    ports = [
        (s.family, (LOOPBACK.get(s.laddr.ip, s.laddr.ip), s.laddr.port))
        for s in sockets
        if s.status == psutil.CONN_LISTEN
    ]
    return ports + [(s.family, s.laddr) for s in sockets if s.family == socket.AF_UNIX and s.laddr]


def ask(family: int, address: str | tuple[str, int], tls: bool, path: str) -> tuple[int, bytes]:
    connection = socket.socket(family)
    if tls:
        # The certificate names the service, not the loopback address.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = context.wrap_socket(connection)
    with connection:
        connection.settimeout(4)
        connection.connect(address)
        connection.sendall(
            f"GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode()
        )
        response = HTTPResponse(connection)
        response.begin()
        return response.status, response.read()


def problem() -> str | None:
    try:
        found = listeners(int(PID_FILE.read_text()))
    except (OSError, psutil.Error):
        found = []
    # The leader of several nodes also listens for the others, and not in HTTP.
    for (family, address), tls in itertools.product(found, (False, True)):
        try:
            status, body = ask(family, address, tls, path := "/ready")
            if b'"follower_node"' in body:
                status, _ = ask(family, address, tls, path := "/health")
        except (OSError, HTTPException):
            continue
        return None if status == 200 else f"{path} answered {status}"
    if not found:
        return "the gateway is not listening"
    return f"the gateway does not answer at {found[0][1]}"


if __name__ == "__main__":
    sys.exit(problem())
