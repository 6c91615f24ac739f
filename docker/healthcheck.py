"""Exits 0 when the gateway is ready. A flag, a variable or a file may have set its address."""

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
    return ports or [(s.family, s.laddr) for s in sockets if s.family == socket.AF_UNIX and s.laddr]


def ready_status(family: int, address: str | tuple[str, int], tls: bool) -> int:
    connection = socket.socket(family)
    if tls:
        # The certificate names the service, not the loopback address.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = context.wrap_socket(connection)
    with connection:
        connection.settimeout(4)
        connection.connect(address)
        connection.sendall(b"GET /ready HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        response = HTTPResponse(connection)
        response.begin()
        return response.status


def problem() -> str | None:
    try:
        family, address = listeners(int(PID_FILE.read_text()))[0]
    except (OSError, IndexError, psutil.Error):
        return "the gateway is not listening"
    for tls in (False, True):
        try:
            status = ready_status(family, address, tls)
        except (OSError, HTTPException):
            continue
        return None if status == 200 else f"/ready answered {status}"
    return f"the gateway does not answer at {address}"


if __name__ == "__main__":
    sys.exit(problem())
