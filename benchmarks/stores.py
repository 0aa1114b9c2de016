"""One worker saves through Orbax to a simulated S3 that limits the speed of each connection.

The peer is a plain upload over one connection. `make checkpoint-s3` runs this
in a network namespace.
"""

import http.client
import sys
import tempfile
import time
from collections.abc import Iterator
from statistics import median

from benchmarks import isolation, launch, simulated_s3
from benchmarks.contest import BenchmarkError, Round, alternate, start
from benchmarks.report import Row, format_table

CONNECTION_BYTES_PER_SECOND = 20e6
TARGET_BYTES_PER_SECOND = 300e6
SAVED_BYTES = 1 << 30
# One connection keeps its speed, so a part of the bytes shows it.
UPLOADED_BYTES = 32 << 20


def run(pairs: int) -> Iterator[Row]:
    isolation.require()
    with (
        simulated_s3.serve("models", CONNECTION_BYTES_PER_SECOND) as store,
        tempfile.TemporaryDirectory() as home,
    ):
        env = {"HOME": home, "AWS_ENDPOINT_URL": store.endpoint, "AWS_REGION": store.region}
        env |= {"AWS_ACCESS_KEY_ID": "bench", "AWS_SECRET_ACCESS_KEY": "bench"}
        program = [sys.executable, "-m", "benchmarks.programs.checkpoints", "s3://models"]
        with start("byway", [*launch.byway_run(1, 2), *program, "byway", "1"], env) as ours:
            rounds = alternate(lambda: ours.run("save large", 1), lambda: _upload(store), pairs)
            restores = [ours.run("restore byway-large", 1) for _ in range(pairs)]
            if {restore.value for restore in restores} != {ours.run("checksum large", 1).value}:
                raise BenchmarkError("the restore from S3 gave other values than were saved")
    single = median(UPLOADED_BYTES / upload.seconds for _, upload in rounds)
    for work, timed in (("save", [save for save, _ in rounds]), ("restore", restores)):
        rates = [SAVED_BYTES / one.seconds for one in timed]
        is_held = work == "save"
        yield Row(
            f"{work} 1 GiB, S3 with 20 MB/s a connection",
            f"{median(rates) / 1e6:.0f} MB/s",
            f">= {TARGET_BYTES_PER_SECOND / 1e6:.0f} MB/s" if is_held else "none",
            median(rates) >= TARGET_BYTES_PER_SECOND or not is_held,
            f"{single / 1e6:.1f} MB/s, one connection",
            f"{median(rates) / single:.1f} ({min(rates) / single:.1f}-{max(rates) / single:.1f})",
        )


def _upload(store: simulated_s3.Server) -> Round:
    connection, begun = http.client.HTTPConnection("127.0.0.1", store.server_port), time.monotonic()
    connection.request("PUT", "/models/plain", bytes(UPLOADED_BYTES))
    connection.getresponse().close()
    return Round(time.monotonic() - begun, None)


if __name__ == "__main__":
    results = list(run(7))
    print(format_table(results))
    sys.exit(not all(row.met for row in results))
