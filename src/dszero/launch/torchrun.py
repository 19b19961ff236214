"""Isolates each torchrun restart. Its store survives one, so new ranks would connect to the dead ranks' addresses."""

import os
import time
import uuid
from datetime import timedelta

from torch.distributed import DistStoreError, PrefixStore, Store, TCPStore


def agents_store(timeout: timedelta = timedelta(minutes=5)) -> Store | None:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)


def fresh_part(store: Store, rank: int, size: int, timeout: timedelta) -> Store:
    """Returns a store under a prefix unique to this attempt. Restart counts will not do: they differ by agent."""
    token = uuid.uuid4().hex
    if rank:
        store.set(f"dszero/asks/{rank}", token)
        token = store.get(f"dszero/answer/{token}").decode()
        store.set(f"dszero/{token}/knows/{rank}", "")
    deadline = time.monotonic() + timeout.total_seconds()
    waiting = [] if rank else list(range(1, size))
    while waiting := [other for other in waiting if not store.check([f"dszero/{token}/knows/{other}"])]:
        if time.monotonic() > deadline:
            raise DistStoreError(f"Ranks {waiting} have not started within the timeout.")
        for other in waiting:  # The request may be stale, from an earlier attempt, until the new rank overwrites it.
            store.set(f"dszero/answer/{store.get(f'dszero/asks/{other}').decode()}", token)
        time.sleep(0.05)
    return PrefixStore(f"dszero/{token}", store)
