"""The tests' shortcut to the `gpuheap` command behaves as a new process would."""

from pathlib import Path

from support.processes import environment
from support.warm_start import run_warm


def test_each_run_has_its_own_folder_variables_outputs_and_status(write, monkeypatch):
    program = """
        import os, sys
        print(os.path.basename(os.getcwd()), os.path.basename(os.environ["TMPDIR"]))
        sys.exit(int(sys.argv[1]))
    """
    for status, name in enumerate(["first", "second"]):
        write(f"{name}/job.py", program)
        with monkeypatch.context() as patch:
            patch.chdir(name)
            ran = run_warm(["run", "job.py", str(status)], environment(TMPDIR=str(Path.cwd())))
        assert (ran.returncode, ran.stdout) == (status, f"{name} {name}\n")
        assert ran.stderr.count("Using the host driver") == 1


def test_process_that_forks_has_not_loaded_cuda_even_after_a_run_that_did(write, checked_cuda):
    program = """
        import os, pathlib, gpuheap
        gpuheap.heap().alloc(8)
        command = pathlib.Path(f"/proc/{os.getppid()}/status").read_text()
        server = command.partition("PPid:")[2].split()[0]
        for process in "self", server:
            print("libcuda.so" in pathlib.Path(f"/proc/{process}/maps").read_text())
    """
    for _ in range(2):
        ran = run_warm(["run", write("job.py", program)], environment(**checked_cuda))
        assert ran.stdout.split() == ["True", "False"], ran.stderr
