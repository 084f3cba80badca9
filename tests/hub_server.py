"""Enough of the Hub, on 127.0.0.1, for the real client to upload to and download from."""

import base64
import hashlib
import json
import re
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_the_test_token"
LICENCES = ["apache-2.0", "mit"]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.blobs = {}, {}, {}
        self.drops_uploads, self.read_only, self.may_create = False, set(), True

    def revision(self, repo):
        return hashlib.sha1(repr(sorted(self.repos[repo].items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body=b"", status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_PUT(self):
        if self.server.drops_uploads:
            self.rfile.read(100)
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        self.server.blobs[self.path.rpartition("/")[2]] = self.body()
        self.reply()

    def do_POST(self):
        hub, path, body = self.server, urlsplit(self.path).path, self.body()
        if path == "/api/validate-yaml":
            licence = re.search(r"^license: (.*)$", json.loads(body)["content"], re.MULTILINE)
            if licence and licence[1] not in LICENCES:
                return self.reply({"errors": [{"message": f'"license" must be one of {LICENCES}'}]}, 400)
            return self.reply({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create" and not hub.may_create:  # as for a token that is for one repository
            return self.reply({"error": "This token cannot create repositories"}, 401)
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request.get('organization') or 'user'}/{request['name']}"
            status = 409 if repo in hub.repos else 200
            hub.repos.setdefault(repo, {})
            hub.private.setdefault(repo, bool(request.get("private") or request.get("visibility") == "private"))
            return self.reply({"url": f"{hub.url}/{repo}"}, status)
        if "/preupload/" in path:
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = ["lfs" if name.endswith("model.safetensors") else "regular" for name in names]
            return self.reply(
                {
                    "files": [
                        {"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in zip(names, modes, strict=True)
                    ]
                }
            )
        if path.endswith("/objects/batch"):
            objects = [
                o | {"actions": {"upload": {"href": f"{hub.url}/blob/{o['oid']}"}}} for o in json.loads(body)["objects"]
            ]
            return self.reply({"transfer": "basic", "objects": objects})
        repo = re.fullmatch(r"/api/models/(.+)/commit/main", path)[1]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "deletedFile":
                del hub.repos[repo][line["value"]["path"]]
            if line["key"] in ("file", "lfsFile"):
                file = line["value"]
                hub.repos[repo][file["path"]] = (
                    hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                )
        self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{hub.revision(repo)}", "commitOid": hub.revision(repo)})

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if match := re.fullmatch(r"/api/models/(.+)/auth-check/write", path):
            if self.headers.get("Authorization") != f"Bearer {TOKEN}":
                return self.reply({"error": "Invalid credentials"}, 401)
            return self.reply({}, 403 if match[1] in hub.read_only else 200)
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?", path)
        repo, kind, name = match.groups() if match else (None, None, None)
        if repo not in hub.repos:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        files, revision = hub.repos[repo], hub.revision(repo)
        if kind in (None, "revision"):
            return self.reply(
                {
                    "id": repo,
                    "sha": revision,
                    "private": hub.private[repo],
                    "siblings": [{"rfilename": n} for n in files],
                }
            )
        if kind == "tree" and not name:
            return self.reply(
                [
                    {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                    for n, d in files.items()
                ]
            )
        if name not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=revision)
        self.reply(files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"', X_Repo_Commit=revision)

    do_HEAD = do_GET
