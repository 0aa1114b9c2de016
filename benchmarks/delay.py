"""A relay on loopback that delays each direction of a connection, as a long wire does."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

READ_BYTES = 1 << 20


@contextmanager
def relay(port: int, seconds: float) -> Iterator[int]:
    """Gives a port whose connections reach `port`, with this delay each way."""
    with asyncio.Runner() as runner:
        loop, stop = runner.get_loop(), asyncio.Event()
        server = runner.run(asyncio.start_server(partial(_connect, port, seconds), "127.0.0.1", 0))
        thread = threading.Thread(target=loop.run_until_complete, args=(stop.wait(),))
        thread.start()
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()
            server.close()


async def _connect(
    port: int, seconds: float, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
    with suppress(asyncio.CancelledError):
        await asyncio.gather(_pass(reader, far_writer, seconds), _pass(far_reader, writer, seconds))


async def _pass(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: float) -> None:
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(READ_BYTES):
            asyncio.get_running_loop().call_later(seconds, writer.write, data)
        await asyncio.sleep(seconds)
