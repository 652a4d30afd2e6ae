"""Talking to what listens on loopback."""

import socket
import urllib.error
import urllib.parse
import urllib.request

from harness.process import Failure

HOST = "127.0.0.1"
WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def get(url: str) -> str:
    try:
        with WITHOUT_PROXY.open(url, timeout=10) as response:
            return str(response.read().decode())
    except urllib.error.HTTPError as error:
        raise Failure(f"{urllib.parse.unquote_plus(url)}: {error.code} {error.read().decode()}") from error
    except OSError as error:
        raise Failure(f"{url}: {error}") from error
