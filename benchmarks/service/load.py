"""Throughput with half of the queries uncached: python -m benchmarks.service.load ENGINE_URL --clients 32"""

import argparse
import asyncio
import itertools
import random
import re
import time
from collections import Counter
from pathlib import Path

import aiohttp
import numpy as np

from benchmarks import describe_cpu
from benchmarks.service import build_rescore_request, create_temporary_index, index_flickr, read_query_texts
from es_acg.storage.engine.client import build_auth_headers
from tests.support.service import Service, run_service

REPORT_INTERVAL_SECONDS = 10
ERROR_BACKOFF_SECONDS = 0.2


def read_resident_memory_mb(process_id: int) -> int:
    status = Path(f"/proc/{process_id}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) // 1024


async def generate_load(service: Service, index_name: str, arguments: argparse.Namespace) -> None:
    search_url = f"{service.url}/{index_name}/_search"
    query_texts = read_query_texts()
    unique_suffixes = itertools.count()
    generator = random.Random(0)
    statuses: list[str] = []
    latencies_ms: list[float] = []

    async def run_client(session):
        while True:
            text = generator.choice(query_texts)
            if generator.random() < 0.5:  # A term that no document has misses every cache, and gives the same hits.
                text += f" 7{next(unique_suffixes):06}"
            start_time = time.perf_counter()
            async with session.post(search_url, json=build_rescore_request(text)) as response:
                body = await response.json()
            latencies_ms.append(1000 * (time.perf_counter() - start_time))
            statuses.append(body["acg"]["status"] if response.ok else str(response.status))
            if not response.ok:
                await asyncio.sleep(ERROR_BACKOFF_SECONDS)

    async with aiohttp.ClientSession(headers=build_auth_headers()) as session:
        tasks = [asyncio.create_task(run_client(session)) for _ in range(arguments.clients)]
        for elapsed_seconds in range(0, arguments.seconds, REPORT_INTERVAL_SECONDS):
            if arguments.fault_command and elapsed_seconds == REPORT_INTERVAL_SECONDS:
                await asyncio.create_subprocess_shell(arguments.fault_command)
            previous_count = len(statuses)
            await asyncio.sleep(REPORT_INTERVAL_SECONDS)
            memory_mb = read_resident_memory_mb(service.process.pid)
            status_counts = dict(Counter(statuses[previous_count:]))
            print(f"{elapsed_seconds + REPORT_INTERVAL_SECONDS:4} s  {memory_mb} MB  {status_counts}", flush=True)
        for task in tasks:
            assert task.cancel(), task.exception()
    median, p99 = np.percentile(latencies_ms, [50, 99])
    print(f"{len(statuses) / arguments.seconds:.0f} queries a second, median {median:.0f} ms, p99 {p99:.0f} ms")
    print(dict(Counter(statuses)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine_url")
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--fault-command", metavar="COMMAND", help="run after 10 s, to kill and restart the engine")
    arguments = parser.parse_args()
    print(f"{describe_cpu()}; {arguments.clients} clients")
    with create_temporary_index(arguments.engine_url) as index_name:
        target = f"{arguments.engine_url}/{index_name}"
        index_flickr(target)
        with run_service(target) as service:
            asyncio.run(generate_load(service, index_name, arguments))


if __name__ == "__main__":
    main()
