from importlib.metadata import entry_points, version

import pytest

from gpuheap import cli

pytestmark = pytest.mark.usefixtures("clean_slate")


def test_version_is_the_packages(gpuheap):
    assert gpuheap("--version").stdout == f"gpuheap {version('gpuheap')}\n"


def test_installed_command_is_the_same_as_python_m():
    (command,) = entry_points(group="console_scripts", name="gpuheap")
    assert command.load() is cli.main


@pytest.mark.parametrize("command", ["run", "replay", "doctor"])
def test_every_command_has_help(gpuheap, command):
    result = gpuheap(command, "--help")
    assert result.returncode == 0
    assert "--json FILE" in result.stdout


def test_unknown_command_is_wrong_use(refused):
    assert "No such command" in refused("rum")
