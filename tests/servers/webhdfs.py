"""A strict mock of a WebHDFS namenode and its datanode."""

import dataclasses
import itertools
from urllib.parse import quote, urlencode

from .clouds import SECRET, Cloud

ROOT = "/webhdfs/v1/models"
PARAMETERS = {"op", "offset", "length", "buffersize", "user.name", "delegation", "namenoderpcaddress"}


@dataclasses.dataclass
class File:
    data: bytes
    number: int
    time: int = 1_790_000_000_000

    def status(self):
        return {"type": "FILE", "length": len(self.data), "fileId": self.number, "modificationTime": self.time}


class Hdfs(Cloud):
    """`accepts(query)` judges who asks. Every file has the same time, as `distcp -pt` would leave it."""

    kind = "webhdfs"

    def __init__(self, _, monkeypatch):
        super().__init__(monkeypatch)
        self.objects, self.numbers = {}, itertools.count(16400)
        self.accepts = lambda query: query.get("delegation") == SECRET
        self.namenode, self.datanode = self.open_door(), self.open_door()

    def settings(self):
        return {"WEBHDFS_TOKEN": self.secret}

    def url(self, key):
        return f"{self.endpoint.replace('https:', 'swebhdfs:').replace('http:', 'webhdfs:')}/models/{key}"

    def put(self, key, data):
        with self.lock:
            self.objects[key] = File(data, next(self.numbers))

    def delete(self, key):
        del self.objects[key]

    def range_of(self, call):
        start, length = int(call.query.get("offset", 0)), int(call.query.get("length", 1 << 40))
        return range(start, start + length) if call.door is self.datanode else range(0)

    def action_of(self, call):
        return {"LISTSTATUS": "list", "GETFILESTATUS": "status"}.get(call.query.get("op"))

    def refuse(self, call, status, code, message="Refused by the test"):
        error = {"exception": code, "javaClassName": f"java.io.{code}", "message": message}
        call.answer(status, {"RemoteException": error})

    def status(self, key, suffix=""):
        if key in self.objects:
            found = self.objects[key].status() | {"blockSize": 134217728, "replication": 3, "permission": "644"}
        else:
            found = {"type": "DIRECTORY", "length": 0, "fileId": 16385, "modificationTime": 1, "permission": "755"}
        return found | {"pathSuffix": suffix, "accessTime": next(self.numbers), "owner": "me", "group": "supergroup"}

    def serve(self, call):
        operation, key = call.query.get("op", "").upper(), call.path.removeprefix(ROOT).strip("/")
        known = {"OPEN"} | ({"LISTSTATUS", "GETFILESTATUS"} if call.door is self.namenode else set())
        if call.method != "GET" or operation not in known or not call.query.keys() <= PARAMETERS:
            return self.refuse(call, 400, "IllegalArgumentException", "Invalid value for webhdfs parameter")
        if not self.accepts(call.query):
            code = "InvalidToken" if "delegation" in call.query else "AccessControlException"
            return self.refuse(call, 403, code, f"Permission denied: {call.query}")
        with self.lock:
            below = f"{key}/".lstrip("/")
            children = sorted({name[len(below) :].split("/")[0] for name in self.objects if name.startswith(below)})
            is_there = key in self.objects or (children and operation != "OPEN")
            if not (call.path.startswith(ROOT) and is_there):
                return self.refuse(call, 404, "FileNotFoundException", f"File does not exist: {call.path}")
            if operation == "GETFILESTATUS":
                return call.answer(200, {"FileStatus": self.status(key)})
            if operation == "LISTSTATUS":
                statuses = [self.status(below + name, name) for name in children] or [self.status(key)]
                return call.answer(200, {"FileStatuses": {"FileStatus": statuses}})
            return self.open(call, self.objects[key].data)

    def open(self, call, data):
        offset = int(call.query.get("offset", 0))
        if call.door is self.namenode:
            if offset >= len(data) > 0:
                return self.refuse(call, 403, "IOException", f"Offset={offset} out of the range [0, {len(data)}); OPEN")
            query = urlencode(call.query | {"namenoderpcaddress": "namenode:8020"})
            return call.redirect(f"{self.datanode.url}{quote(call.path)}?{query}")
        if offset > len(data):
            return self.refuse(call, 403, "EOFException", "Cannot seek after EOF")
        return call.answer(200, data[call.range.start : call.range.stop], "application/octet-stream")
