"""Azure Blob Storage, as Microsoft's emulator, filled and read back by Microsoft's SDK."""

import base64
import contextlib
import itertools
import os
import re
import shutil
import subprocess
import urllib.error
import urllib.request
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from azure.storage.blob import ContainerClient, generate_container_sas

from .clouds import SECRET, Cloud, xml
from .stores import range_in

ACCOUNT = "madeup"
# The last that this Azurite knows.
API_VERSION = "2025-11-05"
BOM = b"\xef\xbb\xbf"


@contextlib.contextmanager
def start(home):
    """Yields its address."""
    program = shutil.which("azurite-blob")
    assert program, "Azurite is not on PATH; scripts/test installs it"
    quiet = ["--disableTelemetry", "--inMemoryPersistence", "--silent"]
    env = {"HOME": str(home), "PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{ACCOUNT}:{SECRET}"}
    # Idle connections stay open, or the SDK could meet one just as it closes.
    command = [program, *quiet, "--blobHost", "127.0.0.1", "--blobPort", "0", "--blobKeepAliveTimeout", "3600"]
    with subprocess.Popen(command, env=env, cwd=home, stdout=subprocess.PIPE, text=True) as server:
        try:
            ready = next((line for line in server.stdout if "listens on" in line), None)
            assert ready, "Azurite did not start"
            yield ready.split()[-1]
        finally:
            server.kill()


class Azure(Cloud):
    """A container of its own. The door adds what Azurite lacks: Put Block From URL while `can_copy`, and bearer tokens
    without TLS, which `accepts(token)` judges."""

    kind, numbers = "az", itertools.count()

    def __init__(self, address, monkeypatch):
        super().__init__(monkeypatch)
        self.address, self.container = address, f"models-{next(self.numbers)}"
        self.accepts, self.can_copy = lambda token: False, True
        key = {"account_name": ACCOUNT, "account_key": SECRET}
        client = ContainerClient(f"{address}/{ACCOUNT}", self.container, key, api_version=API_VERSION, retry_total=0)
        self.client = self.enter_context(client)
        client.create_container()
        self.callback(client.delete_container)
        self.open_door(address)

    def settings(self):
        where = f"BlobEndpoint={self.endpoint}/{ACCOUNT}"
        return {
            "AZURE_STORAGE_CONNECTION_STRING": f"AccountName={ACCOUNT};AccountKey={self.secret};{where};",
            "AZURE_STORAGE_ENDPOINT": f"{self.endpoint}/{ACCOUNT}",
        }

    def url(self, key):
        return f"az://{self.container}/{key}"

    def put(self, key, data):
        self.client.upload_blob(key, data, overwrite=True)

    def get(self, key):
        return self.client.download_blob(key).readall()

    def delete(self, key):
        self.client.delete_blob(key)

    def names(self):
        return set(self.client.list_blob_names())

    def sas(self, permission="racwdl"):
        return generate_container_sas(ACCOUNT, self.container, SECRET, permission=permission, expiry="2100-01-01")

    def range_of(self, call):
        return range_in(call.headers, "x-ms-range") or super().range_of(call)

    def action_of(self, call):
        part = "copy" if "x-ms-copy-source" in call.headers else "part"
        blocks = "complete" if call.is_write else "list parts"
        return {"list": "list", "block": part, "blocklist": blocks}.get(call.query.get("comp"))

    def refuse(self, call, status, code):
        reply = BOM + xml("Error", Code=code, Message="Refused by the test").encode()
        call.answer(status, reply, "application/xml", {"x-ms-error-code": code})

    def sign(self, call, **changes):
        """Makes a request acceptable to Azurite, with `changes` to its query."""
        call.headers = {name: value for name, value in call.headers.items() if name != "authorization"}
        query = urlencode(call.query | changes | dict(parse_qsl(self.sas())), quote_via=quote)
        call.target = f"{urlsplit(call.target).path}?{query}"

    def serve(self, call):
        headers = call.headers
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme == "Bearer":
            if not self.accepts(token) or headers.get("x-ms-version", "") < "2017-11-09":
                return call.refuse(401, "InvalidAuthenticationInfo")
            self.sign(call)
        if call.action in ("part", "copy") and self.has_ids_of_another_length(call):
            return call.refuse(400, "InvalidBlobOrBlock")
        call.pass_on()
        if call.action == "list" and call.status == 200 and self.page_size < 1000:
            self.sign(call, maxresults=self.page_size)
            call.status = None
            call.pass_on()
        if call.action == "copy" and call.status == 501 and self.can_copy:
            self.copy(call)
        # In these two the real service differs.
        if call.status == 400 and b"contentMD5 doesn" in call.reply:
            call.refuse(400, "Md5Mismatch")
        if call.reply.startswith(b"<?xml") and call.action != "get":
            call.reply = BOM + call.reply
        call.headers = headers
        return None

    def has_ids_of_another_length(self, call):
        """Azurite compares a block's id only with those that are not committed."""
        url = f"{self.address}{urlsplit(call.target).path}?comp=blocklist&{self.sas()}"
        try:
            with urllib.request.urlopen(url) as reply:
                committed = re.search(b"<Name>(.*?)</Name>", reply.read())
        except urllib.error.HTTPError:
            return False
        return committed and len(base64.b64decode(committed[1])) != len(base64.b64decode(call.query["blockid"]))

    def copy(self, call):
        """The source is read with its own credentials alone: the request's key does not cover it."""
        headers, source = call.headers, urlsplit(call.headers["x-ms-copy-source"])
        query = source.query
        if bearer := headers.get("x-ms-copy-source-authorization"):
            query = self.sas() if self.accepts(bearer.removeprefix("Bearer ")) else ""
        asked = {
            name: headers[f"x-ms-source-{name}"] for name in ("range", "if-match") if f"x-ms-source-{name}" in headers
        }
        try:
            with urllib.request.urlopen(
                urllib.request.Request(f"{self.address}{source.path}?{query}", None, asked)
            ) as reply:
                data = reply.read()
        except urllib.error.HTTPError as error:
            return call.refuse(error.code, "CannotVerifyCopySource")
        key = call.path.split("/", 3)[3]
        self.client.get_blob_client(key).stage_block(base64.b64decode(call.query["blockid"]).decode(), data)
        return call.answer(201)
