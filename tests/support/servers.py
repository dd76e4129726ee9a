"""Servers on loopback for each kind of URI. Each publishes a folder, and gives its location."""

import base64
import hashlib
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import flask
import pytest
import requests
import tenacity
from werkzeug.serving import WSGIRequestHandler, make_server

from tests.support.buckets import LOGIN, Bucket
from tests.support.processes import BIN, wait_until
from tests.support.unreliable import free_port

PROGRAMS = BIN.parent / "servers"
HUB_TOKEN = "hf_token_for_tests"


def program(name):
    folders = os.pathsep.join(str(PROGRAMS / part) for part in ("sbin", "bin", "node_modules/.bin"))
    return shutil.which(name, path=folders) or pytest.skip(f"needs {name}: docs/development.md")


def files_in(folder):
    return [(str(p.relative_to(folder)), p.read_bytes()) for p in folder.rglob("*") if p.is_file()]


@contextmanager
def listening(port, *command, **options):
    quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    with subprocess.Popen([*map(str, command)], **quiet, **options) as server:
        try:
            with socket.socket() as probe:
                wait_until(lambda: server.poll() or probe.connect_ex(("127.0.0.1", port)) == 0)
            assert server.poll() is None
            yield
        finally:
            server.kill()


@contextmanager
def seaweed(root):
    """An S3 server that checks signatures, which moto does not."""
    ports = {part: free_port() for part in ("master", "volume", "filer", "s3")}
    command = [program("weed"), "server", "-s3", f"-dir={root}", "-ip=127.0.0.1"]
    command += ["-master.volumeSizeLimitMB=64", "-master.telemetry=false"]
    for part, port in ports.items():
        command += [f"-{part}.port={port}", f"-{part}.port.grpc={free_port()}"]
    with listening(ports["s3"], *command, cwd=root, env=LOGIN):
        patiently = tenacity.Retrying(
            stop=tenacity.stop_after_delay(90), wait=tenacity.wait_fixed(1)
        )
        yield patiently(Bucket, "127.0.0.1", ports["s3"])


@contextmanager
def google(root):
    url = f"http://127.0.0.1:{(port := free_port())}"
    flags = ["start", "--host=127.0.0.1", f"--port={port}", "--in-memory", "--default-bucket=data"]

    def put(key, data, **metadata):
        query = {"uploadType": "media", "name": key}
        kind = {"Content-Type": "application/octet-stream"}
        route = f"{url}/upload/storage/v1/b/data/o"
        (answer := requests.post(route, data, params=query, headers=kind)).raise_for_status()
        if metadata:
            route = f"{url}/storage/v1/b/data/o/{quote(key, safe='')}"
            requests.patch(route, json=metadata).raise_for_status()
        return answer.json()

    def upload(folder, prefix):
        for name, data in files_in(folder):
            put(f"{prefix}/{name}", data)
        return f"gs://data/{prefix}"

    with listening(port, sys.executable, "-m", "gcp_storage_emulator", *flags, cwd=root):
        environment = {"STORAGE_EMULATOR_HOST": url}
        yield SimpleNamespace(upload=upload, put=put, port=port, environment=environment)


@contextmanager
def azurite(root):
    from azure.storage.blob import ContainerClient

    port, key = free_port(), base64.b64encode(b"a key for tests").decode()
    url = f"http://127.0.0.1:{port}/account"
    login = f"DefaultEndpointsProtocol=http;AccountName=account;AccountKey={key};BlobEndpoint={url}"
    flags = ["--blobHost", "127.0.0.1", "--blobPort", port, "--inMemoryPersistence", "--silent"]
    flags += ["--disableTelemetry", "--skipApiVersionCheck"]
    accounts = {**os.environ, "AZURITE_ACCOUNTS": f"account:{key}"}

    def upload(folder, prefix):
        for name, data in files_in(folder):
            container.upload_blob(f"{prefix}/{name}", data, overwrite=True)
        return f"az://data/{prefix}"

    with listening(port, program("azurite-blob"), *flags, cwd=root, env=accounts):
        container = ContainerClient.from_connection_string(login, "data")
        container.create_container()
        environment = {"AZURE_STORAGE_CONNECTION_STRING": login}
        yield SimpleNamespace(upload=upload, environment=environment, key=key, url=url)


def _copying(root, location):
    def upload(folder, prefix):
        shutil.copytree(folder, root / prefix, dirs_exist_ok=True, copy_function=shutil.copy)
        return f"{location}/{prefix}"

    return upload


@contextmanager
def nginx(root):
    """Over TLS, with a certificate of its own."""
    port, command = free_port(), program("nginx")
    (root / "public").mkdir()
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subject += ["-addext", "basicConstraints=critical,CA:FALSE"]
    files = ["-keyout", root / "key", "-out", root / "certificate"]
    making = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files]
    subprocess.run(making, check=True, capture_output=True)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f"{kind}_temp_path {root};" for kind in kinds)
    (root / "nginx.conf").write_text(
        f"user root root; daemon off; master_process off; pid {root}/pid; events {{}} "
        f"http {{ access_log off; {temporary} server {{ listen 127.0.0.1:{port} ssl; "
        f"ssl_certificate certificate; ssl_certificate_key key; root {root}/public; }} }}"
    )
    with listening(port, command, "-e", "stderr", "-c", root / "nginx.conf"):
        yield SimpleNamespace(
            upload=_copying(root / "public", f"https://127.0.0.1:{port}"),
            environment={"SSL_CERT_FILE": str(root / "certificate")},
        )


class _Quiet(WSGIRequestHandler):
    def log(self, *arguments):
        pass


@contextmanager
def running(app):
    server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=_Quiet)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield server.port
    finally:
        server.shutdown()


@contextmanager
def web(root):
    with running(flask.Flask("web", static_url_path="", static_folder=root)) as port:
        url = f"http://127.0.0.1:{port}"
        yield SimpleNamespace(upload=_copying(root, url), port=port, environment={})


@contextmanager
def hub(root):
    """A stand-in for the three routes that are used, since the Hub's server is not published.

    Like the Hub, it sends a file's request on to another server, which must not get the token.
    Raising `state.signature` lets those addresses expire. The next `state.busy` requests get 429.
    """
    app, files = flask.Flask("hub"), flask.Flask("files", static_url_path="", static_folder=root)
    state = SimpleNamespace(redirects=0, signature=0, busy=0)

    @files.before_request
    def check_signature():
        if flask.request.authorization or flask.request.args["signed"] != str(state.signature):
            return "", 403

    @app.before_request
    def check_token():
        if flask.request.headers.get("Authorization") != f"Bearer {HUB_TOKEN}":
            return "", 401, {"X-Error-Code": "RepoNotFound"}
        if state.busy:
            state.busy -= 1
            return "", 429, {"RateLimit": '"api";r=0;t=77'}

    @app.get("/api/datasets/owner/name")
    @app.get("/api/datasets/owner/name/revision/v1")
    def describe():
        return {
            "id": "owner/name",
            "sha": hashlib.sha1(repr(sorted(root.iterdir())).encode()).hexdigest(),
        }

    @app.get("/api/datasets/owner/name/tree/<string(length=40):commit>")
    @app.get("/api/datasets/owner/name/tree/<string(length=40):commit>/<path:folder>")
    def tree(commit, folder=""):
        is_deep = flask.request.args.get("recursive", "").lower() == "true"
        found = Path(root, folder).glob("**/*" if is_deep else "*")
        return [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(root)),
                "size": path.stat().st_size,
                "oid": hashlib.sha1(path.read_bytes() if path.is_file() else b"").hexdigest(),
            }
            for path in found
        ]

    @app.get("/datasets/owner/name/resolve/<string(length=40):commit>/<path:name>")
    def resolve(commit, name):
        state.redirects += 1
        return flask.redirect(f"http://127.0.0.1:{files_port}/{name}?signed={state.signature}")

    with running(app) as port, running(files) as files_port, pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{port}")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        upload = _copying(root, "hf://datasets/owner/name@v1")
        yield SimpleNamespace(upload=upload, state=state, environment={"HF_TOKEN": HUB_TOKEN})
