"""A double of the model hub on loopback. It serves one folder by file name, and lists nothing."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME = "someone/tiny"
COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        repository, _, rest = self.path[1:].partition("/resolve/")
        file = rest.partition("/")[2]
        if fault := hub.faults.get((self.command, file)) or hub.faults.get(file):
            return self._answer(*fault)
        if repository != NAME:
            return self._answer(404, "RepoNotFound")
        if not (hub.folder / file).is_file():
            return self._answer(404, None if hub.mirror else "EntryNotFound")
        return self._answer(200, None, (hub.folder / file).read_bytes())

    do_GET = do_HEAD

    def do_CONNECT(self):
        """As a proxy, it refuses everything."""
        self._answer(403, None)

    def _answer(self, status, code, content=b""):
        self.server.requests.append(self.path)
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        if code:
            self.send_header("X-Error-Code", code)
        if status == 200 or code == "EntryNotFound":
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder):
    """`faults` gives a status and an error code for a file, or for a method and a file.

    A `mirror` answers for an absent file with a bare 404, of which the client keeps no note.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.folder, hub.faults, hub.mirror, hub.requests = folder, {}, False, []
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
