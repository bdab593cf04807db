"""`pytest --gpuheap-check`: each memory error fails the test that made it."""

from collections.abc import Generator

import pytest

import gpuheap
from gpuheap._checking import session
from gpuheap._checking.session import Findings
from gpuheap._checking.suppression import parse_rule

_Reporting = Generator[None, pytest.TestReport, pytest.TestReport]


class Checking:
    def __init__(self, config: pytest.Config, check: bool | str) -> None:
        try:
            texts = [*config.getini("gpuheap_suppress"), *config.getoption("--gpuheap-suppress")]
            rules = list(map(parse_rule, texts))
            gpuheap.install(check=check)
        except gpuheap.Error as error:
            raise pytest.UsageError(f"gpuheap cannot check these tests. {error}") from None
        self._session = session.current()
        self._session.rules += rules
        self._of_no_test = Findings()
        self._killer: str | None = None  # The test whose fault has killed the context.

    def pytest_collection_finish(self) -> None:
        self._of_no_test += self._session.verify()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> _Reporting:
        report = yield
        if self._killer not in (None, item.nodeid):
            if report.failed:
                report.outcome = "skipped"
                reason = f"Skipped: the GPU is unusable since {self._killer}."
                report.longrepr = str(item.path), item.location[1] or 0, reason
            return report
        found = self._session.verify()
        if self._session.lost_context:
            self._killer = item.nodeid
        self._of_no_test += [finding for finding in found if finding.severity != "error"]
        if errors := Findings(finding for finding in found if finding.severity == "error"):
            if report.failed:
                report.sections.append(("gpuheap", repr(errors)))
            else:
                # A mark of xfail expects some other failure, so it does not excuse this one.
                vars(report).pop("wasxfail", None)
                report.outcome, report.longrepr = "failed", repr(errors)
        return report

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._of_no_test += self._session.verify()
        has_errors = any(finding.severity == "error" for finding in self._of_no_test)
        if has_errors and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._of_no_test:
            terminalreporter.section("gpuheap")
            terminalreporter.line(repr(self._of_no_test))
