"""What passes between processes stays with one user, and one process's trouble with that one."""

import json
import os
import secrets
import socket
import stat

import pytest

from gpuheap._base import runlog
from gpuheap._memory import sharing
from support import MiB
from support.processes import output_of, python
from support.users import NOBODY, needs_root

PRELUDE = """
    import json, os, resource, socket, sys, gpuheap
    from gpuheap import _core
    from gpuheap._memory import sharing
    ticket, driver = sharing.Ticket(*json.loads(sys.argv[1])), _core.open_driver("host", 0)

    def receive():
        try:
            sharing.SharedBlock(ticket, driver)
        except gpuheap.Error as error:
            print(error)
"""


@pytest.fixture
def ticket(host):
    heap = host.heap()
    with heap.alloc(64 * MiB) as block:
        yield sharing.offer(heap, block.ptr)


def connect_to(ticket):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(ticket.socket_name)
    return connection


@needs_root
def test_sender_gives_no_page_to_another_user_who_has_the_ticket(ticket):
    program = f"""
    os.setuid({NOBODY})
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(ticket.socket_name)
    try:
        connection.send(sharing._REQUEST.pack(ticket.secret.encode(), *ticket[2:4], 0, 1))
        print(len(socket.recv_fds(connection, 1 << 16, 64)[1]))
    except ConnectionError:
        print(0)
    receive()
    """
    pages, error = output_of(PRELUDE + program, json.dumps(ticket)).splitlines()
    assert pages == "0"
    assert "belongs to another user" in error


@needs_root
def test_receiver_tells_nothing_to_another_user_at_the_senders_name(ticket):
    program = f"""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    os.seteuid({NOBODY})
    listener.bind(ticket.socket_name)
    listener.listen()
    os.seteuid(0)
    receive()
    print(listener.accept()[0].recv(1000))
    """
    orphan = ticket._replace(socket_name=f"\0gpuheap-{secrets.token_hex(12)}")
    error, heard = output_of(PRELUDE + program, json.dumps(orphan), timeout=30).splitlines()
    assert "belongs to another user" in error
    assert heard == "b''"


def test_receiver_with_too_many_open_files_is_told_so(ticket):
    program = """
    resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))
    receive()
    """
    assert "ulimit -n" in output_of(PRELUDE + program, json.dumps(ticket))


@pytest.mark.parametrize("nonsense", [b"", b"\xff", b"[1]", b"[" * 60_000], ids=len)
def test_nonsense_does_not_stop_the_sender(host, ticket, nonsense):
    with connect_to(ticket) as connection:
        connection.send(nonsense)
    block = sharing.SharedBlock(ticket, host.driver)
    assert host.read(block.ptr, 1) == b"\0"
    block.close()


def test_writers_folder_is_private_under_any_umask(tmp_path):
    program = """
        import os, pathlib, sys, gpuheap
        os.umask(0)
        with gpuheap.record(sys.argv[1]):
            [socket] = pathlib.Path(os.environ["TMPDIR"]).glob("*/socket")
            print(socket.parent.stat().st_mode)
    """
    mode = output_of(program, str(tmp_path / "job.gpuheap"), TMPDIR=str(tmp_path))
    assert stat.S_IMODE(int(mode)) == 0o700


@needs_root
def test_process_puts_no_ring_into_another_users_folder(tmp_path):
    os.chown(tmp_path, NOBODY, NOBODY)
    program = "import gpuheap; print(gpuheap.heap(driver='host').alloc(100).nbytes)"
    result = python(program, GPUHEAP_RECORDING=str(tmp_path))
    assert (result.stdout, list(tmp_path.iterdir())) == ("100\n", [])
    assert f"is not recorded. {tmp_path} belongs to another user." in result.stderr


@needs_root
def test_process_leaves_no_word_in_another_users_run_folder(tmp_path, monkeypatch):
    os.chown(tmp_path, NOBODY, NOBODY)
    monkeypatch.setenv("GPUHEAP_RUN_DIRECTORY", str(tmp_path))
    runlog.keep_shortage("Out of memory")
    assert (runlog.note("A note"), list(tmp_path.iterdir())) == (False, [])


@needs_root
def test_heap_and_checker_leave_no_file_in_another_users_run_folder(tmp_path):
    os.chown(tmp_path, NOBODY, NOBODY)
    program = """
        import ctypes, gpuheap
        gpuheap.install(driver="host", check=True)
        block = gpuheap.heap().alloc(100)
        ctypes.memset(block.ptr, 0, 101)
        block.free()
        print(len(gpuheap.verify()))
    """
    result = python(program, GPUHEAP_RUN_DIRECTORY=str(tmp_path))
    assert (result.stdout, list(tmp_path.iterdir())) == ("1\n", [])
    assert "whose file cannot be made: Permission denied" in result.stderr
    assert "what the checker found cannot be saved: Permission denied" in result.stderr


def test_shortage_is_saved_when_a_path_in_it_is_not_utf_8(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUHEAP_RUN_DIRECTORY", str(tmp_path))
    runlog.keep_shortage(os.fsdecode(b"caf\xe9.py"))
    assert runlog.read(tmp_path).shortages == {os.getpid(): r"caf\udce9.py"}
