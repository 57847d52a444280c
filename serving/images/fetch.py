"""Fetches an image from a host that the operator allows, within a deadline and a size."""

import http.client
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from hloserve.common.errors import HloserveError
from hloserve.serving import limits

_PORTS = {"http": 80, "https": 443}


def fetch(url: str, hosts: Sequence[str], deadline_s: float) -> bytes:
    """`deadline_s` is on `time.monotonic`. At most one byte past the limit is returned."""
    try:
        for _ in range(limits.MAX_REDIRECTS + 1):
            status, location, body = _get(_allowed(url, hosts), deadline_s)
            if status == 200:
                return body
            if not (300 <= status < 400 and location):
                raise HloserveError(f"its host answered {status}")
            url = urljoin(url, location)
    except HloserveError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        is_late = time.monotonic() >= deadline_s
        cause = f"it took over {limits.MAX_FETCH_S} s" if is_late else type(error).__name__
        raise HloserveError(f"fetching it failed: {cause}") from None
    raise HloserveError(f"its host redirected more than {limits.MAX_REDIRECTS} times")


def _allowed(url: str, hosts: Sequence[str]) -> SplitResult:
    parts = urlsplit(url)
    name = parts.hostname or ""
    name = f"[{name}]" if ":" in name else name
    names = {name, f"{name}:{parts.port or _PORTS.get(parts.scheme)}"}
    if parts.scheme not in _PORTS or not names & {host.lower() for host in hosts}:
        raise HloserveError(
            f"its URL leads to {name!r:.80}, which --allowed_media_domains does not list; send "
            "the image as a data: URL"
        )
    return parts


def _get(url: SplitResult, deadline_s: float) -> tuple[int, str | None, bytes]:
    def left_s() -> float:
        if (left := deadline_s - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def cut(opened: socket.socket) -> None:
        with suppress(OSError):
            opened.shutdown(socket.SHUT_RDWR)

    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    with closing(
        kind(url.hostname or "", url.port or _PORTS[url.scheme], timeout=left_s())
    ) as link:
        link.connect()
        # A socket's timeout is for each read, which a host that drips bytes never passes.
        timer = threading.Timer(left_s(), cut, [link.sock])
        timer.start()
        try:
            target = (url.path or "/") + (f"?{url.query}" if url.query else "")
            headers = {"User-Agent": "hloserve", "Accept": "image/*"}
            link.request("GET", quote(target, safe="%/?&=:@+,;!$'()*[]"), headers=headers)
            with link.getresponse() as response:
                body = response.read(limits.MAX_IMAGE_BYTES + 1) if response.status == 200 else b""
                left_s()
                return response.status, response.getheader("Location"), body
        finally:
            timer.cancel()
