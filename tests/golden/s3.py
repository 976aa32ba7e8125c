"""moto's S3 on loopback, behind a layer that shortens listings and cuts connections."""

import socket
import threading
from contextlib import contextmanager

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

KEYS_PER_PAGE = 5


class Flaky:
    def __init__(self):
        self._s3 = create_backend_app("s3")
        self.reset()

    def reset(self):
        self.requests = []
        self.drops = lambda request: False

    def __call__(self, environ, start_response):
        if "list-type=2" in environ["QUERY_STRING"] and "max-keys" not in environ["QUERY_STRING"]:
            environ["QUERY_STRING"] += f"&max-keys={KEYS_PER_PAGE}"
        request = "{REQUEST_METHOD} {PATH_INFO}?{QUERY_STRING}".format_map(environ)
        self.requests.append(request)
        if not self.drops(request):
            yield from self._s3(environ, start_response)
            return
        if request.startswith("GET"):
            body = b"".join(self._s3(environ, start_response))
            yield body[: len(body) // 2]
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        raise ConnectionResetError


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextmanager
def served(application):
    """Yields the endpoint."""
    server = make_server("127.0.0.1", 0, application, threaded=True, request_handler=_Quiet)
    thread = threading.Thread(target=server.serve_forever, args=(0.02,))
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()
        server.server_close()
