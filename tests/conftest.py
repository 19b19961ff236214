import gc
import inspect
import itertools
import os

import pytest
from hypothesis import settings

from tests.support.ranks import Ranks
from tests.support.selection import covering

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")

_pools = {}


def _pool(count):
    return _pools.setdefault(count, Ranks(count))


def pytest_addoption(parser):
    parser.addoption("--ranks", type=int, default=2, help="how many ranks run the tests that name no number")
    parser.addoption(
        "--cases",
        choices=("quick", "covering", "all"),
        default="all",
        help="of each test on ranks or in subprocesses: one case, a covering set, or all",
    )


def pytest_collection_modifyitems(config, items):
    kept = []
    for name, cases in itertools.groupby(items, lambda item: item.nodeid.partition("[")[0]):
        kept += _chosen(list(cases), config.getoption("cases"), name)
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept
    gc.freeze()


def _chosen(cases, amount, name):
    return cases


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """The body of a test that is marked `ranks` runs on every rank."""
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    _pool(marker.args[0] if marker.args else pyfuncitem.config.getoption("ranks")).run(pyfuncitem.obj, **arguments)
    return True


def pytest_sessionfinish():
    for pool in _pools.values():
        pool.stop()


@pytest.fixture
def on_ranks():
    """`on_ranks(3, function, ...)`, for a test that spans several numbers of ranks."""
    return lambda count, function, *args, **kwargs: _pool(count).run(function, *args, **kwargs)
