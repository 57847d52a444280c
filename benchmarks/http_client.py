"""A small asyncio client, which leaves most of a small machine to the server."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from tests.serving.processes import KEY


async def post(port: int, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
    """Yields a reply's JSON, or each of its events. Closing it disconnects."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**24)
    try:
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {KEY}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n"
        writer.write(head.encode() + b"Connection: close\r\n\r\n" + data)
        if b"text/event-stream" not in await reader.readuntil(b"\r\n\r\n"):
            yield json.loads(await reader.read())
            return
        # No event is split between chunks, so a chunk's framing lies wholly before `data:`.
        while (event := (await reader.readuntil(b"\n\n")).partition(b"data: ")[2]) != b"[DONE]\n\n":
            yield json.loads(event.decode())
    finally:
        writer.close()


async def last_event(port: int, path: str, body: dict[str, Any]) -> dict[str, Any]:
    async with aclosing(post(port, path, body)) as events:
        return [event async for event in events][-1]
