"""moto's S3 server, with one bucket."""

import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import boto3

from tests.support.processes import BIN, wait_until
from tests.support.unreliable import free_port

LOGIN = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}


class Bucket:
    def __init__(self, host, port):
        url = f"http://{host}:{port}"
        login = {name.lower(): value for name, value in LOGIN.items()}
        self.client = boto3.client("s3", "us-east-1", endpoint_url=url, **login)
        self.client.create_bucket(Bucket="data")
        self.port = port
        self.environment = {**LOGIN, "AWS_ENDPOINT_URL": url, "AWS_DEFAULT_REGION": "us-east-1"}

    def put(self, key, data):
        self.client.put_object(Bucket="data", Key=key, Body=data)

    def upload(self, folder, prefix):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://data/{prefix}"


@contextmanager
def serving(host="127.0.0.1"):
    port = free_port()
    command = [BIN / "moto_server", "-H", host, "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            with socket.socket() as probe:
                wait_until(lambda: probe.connect_ex((host, port)) == 0)
            yield Bucket(host, port)
        finally:
            server.kill()
