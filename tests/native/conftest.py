import fcntl
import subprocess
from pathlib import Path

import pytest

from support import cupti_headers

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def compile_once(tmp_path_factory, worker_id):
    """Runs a compiler once for all the processes of a session, and returns the program."""
    own = tmp_path_factory.getbasetemp()
    folder = own if worker_id == "master" else own.parent

    def compile_once(name, *command):
        with (folder / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / name).exists():
                subprocess.run([*command, "-o", folder / name], check=True)
        return str(folder / name)

    return compile_once


@pytest.fixture
def driver_cases(compile_once, simulator):
    """It is linked against the simulated driver, and runs on whichever the loader finds."""
    headers = cupti_headers.wheel_file("cupti.h").parent
    driver = Path(simulator["LD_LIBRARY_PATH"], "libcuda.so.1")
    source = HERE / "driver_cases/main.cpp"
    return compile_once(
        "driver_cases", "c++", "-std=c++20", f"-I{headers}", source, driver, "-pthread", "-ldl"
    )
