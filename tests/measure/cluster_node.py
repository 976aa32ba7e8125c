"""A Dask scheduler, or with its address a worker, that keeps to the loopback interface."""

import asyncio
import os
import sys


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.bind") and arguments[1][0] != "127.0.0.1":
        print(f"refused {event} {arguments[1]}", file=sys.stderr, flush=True)
        os._exit(1)


async def serve(scheduler=None):
    from distributed import Scheduler, Worker

    local = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    node = Worker(scheduler, nthreads=1, **local) if scheduler else Scheduler(port=0, **local)
    async with node:
        print(node.address, flush=True)
        await node.finished()


if __name__ == "__main__":
    sys.addaudithook(refuse_other_hosts)
    asyncio.run(serve(*sys.argv[1:]))
