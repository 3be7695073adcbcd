"""A server on loopback for the length of a block."""

import contextlib
import threading
from http.server import ThreadingHTTPServer


@contextlib.contextmanager
def listening(handler):
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    with type("Server", (ThreadingHTTPServer,), {"request_queue_size": 64})(("127.0.0.1", 0), quiet) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
