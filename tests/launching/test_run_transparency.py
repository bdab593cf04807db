"""A program cannot tell `gpuheap run` from `python`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SELF_PORTRAIT = """
    import os, signal, sys
    print(ascii(sys.argv), __name__, __file__, __spec__ and __spec__.name, sorted(globals()))
    print(sys.path, sys.flags, sys.executable, sys.modules.get("sitecustomize"))
    print(sorted(os.listdir("/proc/self/fd")), repr(sys.stdin.read()))
    print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
    print([signal.getsignal(number) for number in signal.valid_signals()])
"""
AWKWARD_ARGUMENTS = ["--help", "--", "-m", "--json", "x", "", "a b", os.fsdecode(b"\xff")]


@pytest.mark.parametrize("target", [["app/main.py"], ["-m", "app.main"], ["-mapp.main"]], ids=str)
def test_program_sees_what_it_sees_under_python(gpuheap, python, write, target):
    write("app/main.py", SELF_PORTRAIT)
    expected = python(*target, *AWKWARD_ARGUMENTS, input="typed")
    result = gpuheap("run", "--limit", "1GiB", *target, *AWKWARD_ARGUMENTS, input="typed")
    assert (result.returncode, result.stdout) == (0, expected.stdout)


def test_command_gets_its_words_untouched(gpuheap):
    result = gpuheap("run", "--", "printf", "%s|", "--", "-m", "--help")
    assert result.stdout == "--|-m|--help|"


def test_inherited_descriptors_and_signal_settings_reach_the_program(gpuheap, python, write):
    def like_an_odd_parent():
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)

    script = write("main.py", SELF_PORTRAIT + "    sys.exit(7)")
    with Path(script).open() as extra:
        options = {"input": "", "pass_fds": [extra.fileno()], "preexec_fn": like_an_odd_parent}
        result, expected = gpuheap("run", script, **options), python(script, **options)
    assert (result.returncode, result.stdout) == (7, expected.stdout)


@pytest.mark.parametrize(
    "ending",
    [
        "raise SystemExit(3)",
        "raise SystemExit('a message')",
        "raise ValueError('a traceback')",
        "raise KeyboardInterrupt",
        "import os; os._exit(255)",
        "import os; os.kill(os.getpid(), 15)",
        "import os; os.kill(os.getpid(), 9)",
    ],
)
def test_program_ends_as_it_does_under_python(gpuheap, python, write, ending):
    script = write("main.py", ending)
    result, expected = gpuheap("run", script), python(script)
    assert result.returncode == expected.returncode
    own_lines = [line for line in result.stderr.splitlines() if not line.startswith("gpuheap:")]
    assert own_lines == expected.stderr.splitlines()


def test_reader_sees_the_end_when_the_program_closes_its_output(start, write):
    job = start("run", write("main.py", "import os; os.close(1); os.read(0, 1)"))
    assert job.stdout.read() == ""
    assert job.poll() is None


@pytest.mark.parametrize("descriptor", [0, 1, 2])
def test_standard_stream_may_be_closed(gpuheap, write, descriptor):
    script = write(
        "main.py", "import sys; sys.exit([sys.stdin, sys.stdout, sys.stderr].index(None))"
    )
    result = gpuheap("run", "--json", "out.json", script, preexec_fn=lambda: os.close(descriptor))
    assert (result.returncode, result.stdout) == (descriptor, "")
    assert "Traceback" not in result.stderr


def test_unwritable_summary_leaves_the_status_alone(start, write):
    with Path("/dev/full").open("w") as full:
        assert start("run", write("main.py", "raise SystemExit(5)"), stderr=full).wait() == 5


def test_users_own_sitecustomize_still_runs(gpuheap, write, monkeypatch, tmp_path):
    write("site/sitecustomize.py", "GREETING = 'mine'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    script = write("main.py", "import sys; print(sys.modules['sitecustomize'].GREETING)")
    assert gpuheap("run", script).stdout == "mine\n"


@pytest.mark.parametrize(
    ("folder", "target"),
    [("app", ["app/main.py"]), ("app", ["app"]), (".", ["-m", "main"])],
    ids=str,
)
def test_programs_own_modules_shadow_those_that_gpuheap_has_loaded(write, folder, target):
    program = "import fnmatch, struct, urllib.parse as p; print(struct.WHOSE, p.WHOSE, fnmatch.os)"
    write(f"{folder}/main.py", program)
    write(f"{folder}/__main__.py", program)
    write(f"{folder}/struct.py", "WHOSE = 'mine'")
    write(f"{folder}/urllib/__init__.py", "")
    write(f"{folder}/urllib/parse.py", "WHOSE = 'mine too'")
    write(f"{folder}/fnmatch/notes.txt", "This folder is no package.")
    command = [Path(sys.executable).with_name("gpuheap"), "run", *target]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout.startswith("mine mine too <module 'os'"), result.stderr


@pytest.mark.parametrize("locale", [{}, {"LC_CTYPE": "C"}, {"LC_CTYPE": "C.UTF-8"}], ids=str)
def test_command_runs_in_the_locale_that_it_was_given(gpuheap, locale):
    others = {k: v for k, v in os.environ.items() if not k.startswith(("LC_", "LANG"))}
    result = gpuheap("run", "--", "printenv", "LC_CTYPE", env=others | locale)
    assert result.stdout.split() == list(locale.values())


def test_program_may_remove_its_working_directory(gpuheap, tmp_path):
    Path("scratch").mkdir()
    words = ["-o", tmp_path / "job", "--", "rmdir", tmp_path / "scratch"]
    assert gpuheap("run", *words, cwd="scratch").returncode == 0


def test_no_library_is_imported_before_the_program_asks(gpuheap):
    code = "import sys; print(*{'gpuheap', 'numpy', 'rich', 'torch', 'typer'} & set(sys.modules))"
    assert gpuheap("run", "--", sys.executable, "-c", code).stdout == "gpuheap\n"
