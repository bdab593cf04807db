"""The IPython extension, and how statistics print."""

from xml.etree import ElementTree

from gpuheap import Stats
from gpuheap._base.stats import LibraryStats
from support import GiB, MiB
from support.processes import output_of

SHARES = {"torch": LibraryStats(GiB, 2 * GiB, 1200), "cupy": LibraryStats(0, 512 * MiB, 34)}
STATS = Stats(GiB, 2 * GiB, 3 * GiB, 4 * GiB, 5, 1234, 6, 7, SHARES)


def test_statistics_print_as_a_table():
    assert str(STATS).splitlines() == [
        "             now       peak  allocations",
        "held     3.0 GiB    4.0 GiB",
        "live     1.0 GiB    2.0 GiB        1,234",
        "  torch  1.0 GiB    2.0 GiB        1,200",
        "  cupy       0 B  512.0 MiB           34",
    ]


def test_html_has_the_same_cells():
    rows = ElementTree.fromstring(STATS._repr_html_()).iter("tr")
    words = [" ".join(row.itertext()).split() for row in rows]
    assert words == [line.split() for line in str(STATS).splitlines()]


def test_extension_installs_gpuheap_and_shows_the_heaps_in_use(tmp_path):
    program = """
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in "%load_ext gpuheap", "%gpuheap", "import numpy; a = numpy.ones(1 << 20)":
            shell.run_cell(cell).raise_error()
        shell.run_cell("%gpuheap").raise_error()
    """
    variables = {"GPUHEAP_NUMPY": "1", "GPUHEAP_LIMIT": "1GiB", "GPUHEAP_HOST_DEVICES": "2"}
    before, title, *table = output_of(program, IPYTHONDIR=str(tmp_path), **variables).splitlines()
    assert (before, title) == ("Nothing has used the heap yet.", "host:0, limit 1.0 GiB")
    assert table[-1].split()[:3] == ["numpy", "8.0", "MiB"]
