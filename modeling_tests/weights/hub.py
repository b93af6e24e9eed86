"""A stand-in for the Hub, on this machine's loopback."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def commit_of(name, revision):
    return hashlib.sha1(f"{name}@{revision}".encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(data)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def folder(self, name, revision):
        for (own_name, own), folder in self.server.repositories.items():
            if own_name == name and revision in (own, commit_of(name, own)):
                return folder, commit_of(name, own)
        return None, None

    def do_GET(self):
        self.server.requests.append(path := unquote(urlsplit(self.path).path))
        if found := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            folder, commit = self.folder(found[1], found[2])
            if folder is None:
                return self.reply(b"", 404, X_Error_Code="RepoNotFound")
            if not (folder / found[3]).is_file():
                return self.reply(b"", 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            data = (folder / found[3]).read_bytes()
            return self.reply(data, X_Repo_Commit=commit, ETag=hashlib.sha1(data).hexdigest())
        pattern = r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(/.*)?)?"
        if (found := re.fullmatch(pattern, path)) and not found[4]:
            folder, commit = self.folder(found[1], found[3] or "main")
            files = [file for file in folder.iterdir() if file.is_file()] if folder else []
            if found[2] == "tree":
                entry = {"type": "file", "oid": "0"}
                return self.reply(
                    [entry | {"path": f.name, "size": f.stat().st_size} for f in files]
                )
            siblings = [{"rfilename": file.name} for file in files]
            return self.reply({"id": found[1], "sha": commit, "siblings": siblings})
        return self.reply(b"", 404, X_Error_Code="EntryNotFound")

    do_HEAD = do_GET

    def do_POST(self):
        self.server.requests.append(f"POST {self.path}")
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"{self.server.url}/owner/model"
        if "/preupload/" in self.path:
            how = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [how | file for file in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    (file := self.server.uploads / line["value"]["path"]).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    file.write_bytes(base64.b64decode(line["value"]["content"]))
        return self.reply(
            {"url": url, "commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40}
        )


@contextlib.contextmanager
def hub(uploads):
    """Its `repositories` map a name and a revision to a folder. Uploads go to `uploads`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, server.requests, server.uploads = {}, [], uploads
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
