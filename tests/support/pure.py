"""`pytest --pure` runs the tests that start no process and need no download.

Nobody marks them. Every test begins, and is skipped at the moment when it or one of its fixtures
tries either.
"""

import sys

import pytest

_PROCESS_EVENTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}
_is_enforced = False


def skip_in_a_pure_run():
    if _is_enforced:
        pytest.skip("needs a process or a download")


def pytest_addoption(parser):
    parser.addoption("--pure", action="store_true", help="skip what needs a process or a download")


def pytest_configure(config):
    if config.getoption("pure"):
        sys.addaudithook(lambda event, _: event in _PROCESS_EVENTS and skip_in_a_pure_run())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Spares what pytest itself starts between tests, such as its workers."""
    global _is_enforced
    _is_enforced = item.config.getoption("pure")
    try:
        return (yield)
    finally:
        _is_enforced = False
