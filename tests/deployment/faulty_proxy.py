"""Stands between one site and the real proxy, and commits each fault that a file asks for, once.

A file is named after the fault and the route, as in `drop pull-messages`.
"""

import ssl
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

SLOW_SECONDS = 25


def is_due(fault, path):
    try:
        (orders / f"{fault} {path.rpartition('/')[2]}").unlink()
    except FileNotFoundError:
        return False
    return True


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if is_due("fail", self.path):
            return self.answer(httpx.Response(500))
        if is_due("delay", self.path):
            time.sleep(SLOW_SECONDS)
        try:
            response = upstream.post(self.path, content=body, headers=dict(self.headers))
        except httpx.TransportError:
            response = httpx.Response(502)
        if response.content and is_due("drop", self.path):  # an empty one has no message
            self.close_connection = True
            return None
        return self.answer(response)

    def answer(self, response):
        self.send_response(response.status_code)
        self.send_header("content-length", len(response.content))
        self.end_headers()
        self.wfile.write(response.content)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    host, port, real_port = sys.argv[1:4]
    secrets, orders = map(Path, sys.argv[4:])
    trust = ssl.create_default_context(cafile=secrets / "ca.crt")
    upstream = httpx.Client(base_url=f"https://127.0.0.1:{real_port}", verify=trust, timeout=60)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(secrets / "server.pem", secrets / "server.key")
    server = ThreadingHTTPServer((host, int(port)), Handler)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.serve_forever()
