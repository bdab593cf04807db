"""--gpuheap-check, and marks for leaks and peaks. Without them it does nothing for any test."""

from collections.abc import Generator

import pytest

import gpuheap
from gpuheap._base.sizes import Size, parse_size
from gpuheap._memory.leak_check import BlockTracker

_NO_LEAKS, _PEAK = "gpuheap_no_leaks", "gpuheap_peak"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpuheap")
    group.addoption(
        "--gpuheap-check", action="store_true", help="fail each test that makes a memory error"
    )
    group.addoption(
        "--gpuheap-mode", metavar="MODE", help="the same, as precise, guard or guard-before"
    )
    group.addoption(
        "--gpuheap-suppress",
        action="append",
        default=[],
        metavar="KIND[:FILE[:LINE]]",
        help="leave such findings out",
    )
    parser.addini("gpuheap_suppress", "findings to leave out, one a line", type="linelist")


def pytest_configure(config: pytest.Config) -> None:
    if check := config.getoption("--gpuheap-mode") or config.getoption("--gpuheap-check"):
        from gpuheap._plugins.pytest_checking import Checking

        config.pluginmanager.register(Checking(config, check))
    for line in (
        f"{_NO_LEAKS}(allow=0): fail if the test leaves more of its GPU memory live than that",
        f"{_PEAK}(limit): fail if the test ever has more of its own GPU memory live than that",
    ):
        config.addinivalue_line("markers", line)


def pytest_collection_finish(session: pytest.Session) -> None:
    marks = {mark.name for item in session.items for mark in item.iter_markers()}
    if marks & {_NO_LEAKS, _PEAK}:
        session.config.pluginmanager.register(_MarkedTests())


class _MarkedTests:
    def __init__(self) -> None:
        # A library that kept its own allocator would pass every marked test.
        self._not_installed: gpuheap.Error | None = None
        try:
            gpuheap.install()
        except gpuheap.Error as error:
            self._not_installed = error

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        no_leaks, peak = map(item.get_closest_marker, (_NO_LEAKS, _PEAK))
        if no_leaks is None and peak is None:
            return (yield)
        if self._not_installed is not None:
            pytest.fail(f"gpuheap cannot watch this test. {self._not_installed}", pytrace=False)
        allowed = None if no_leaks is None else _size_in(no_leaks, "allow", default=0)
        limit = None if peak is None else _size_in(peak, "limit", default=None)
        with BlockTracker() as tracker:
            yield
        failures = [
            None if allowed is None else tracker.leak_above(allowed),
            None if limit is None else tracker.peak_above(limit),
        ]
        if any(failures):
            pytest.fail("\n".join(filter(None, failures)), pytrace=False)
        return None


def _size_in(mark: pytest.Mark, keyword: str, default: Size | None) -> int:
    given = [*mark.args, *mark.kwargs.values()] or [default]
    if len(given) > 1 or set(mark.kwargs) - {keyword} or given[0] is None:
        pytest.fail(f"{mark.name} takes one size, as in {keyword}='1GiB'.", pytrace=False)
    try:
        return parse_size(given[0])
    except gpuheap.InvalidArgumentError as error:
        pytest.fail(f"{mark.name}: {error}", pytrace=False)
