"""Joins TensorFlow's trainers without serving the network, if they share a machine."""

import json
import os
import socket

import psutil
import tensorflow as tf

from ingest import ConfigError


def join() -> tf.distribute.Strategy:
    """Returns the strategy for the workers that Ray Train lists in `TF_CONFIG`."""
    config = json.loads(os.environ["TF_CONFIG"])
    hosts, ports = zip(*(w.rsplit(":", 1) for w in config["cluster"]["worker"]), strict=True)
    if len({*hosts}) > 1:
        return tf.distribute.MultiWorkerMirroredStrategy()
    config["cluster"]["worker"] = [f"127.0.0.1:{port}" for port in ports]
    os.environ["TF_CONFIG"] = json.dumps(config if len(ports) > 1 else {})  # one needs no server
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    for found in psutil.Process().net_connections("tcp"):
        if found.status == psutil.CONN_LISTEN and str(found.laddr.port) in ports:
            _tie_to_loopback(found.fd)
    return strategy


def _tie_to_loopback(descriptor: int) -> None:
    """Keeps TensorFlow on loopback.

    It binds to the wildcard address, whichever address it is given.
    """
    with socket.socket(fileno=os.dup(descriptor)) as server:
        try:
            server.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        except (OSError, AttributeError) as error:  # only Linux has that option
            raise ConfigError(
                f"TensorFlow's port cannot be closed to the network here ({error}). "
                "Use --trainers 1, or --framework torch"
            ) from None
