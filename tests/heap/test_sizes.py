import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuheap._base.sizes import LARGEST_SIZE, Limit, format_size, parse_limit, parse_size
from gpuheap.errors import InvalidArgumentError


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        (0, 0),
        (np.int64(4096), 4096),
        ("4096", 4096),
        ("7 b", 7),
        ("8GiB", 8 << 30),
        ("8gib", 8 << 30),
        ("8Gi", 8 << 30),
        ("512 MB", 512_000_000),
        ("512m", 512 << 20),
        ("1.5g", 3 << 29),
        (" .5 KiB ", 512),
        ("2TB", 2 * 10**12),
        ("4.35 MB", 4_350_000),  # A float would give one byte fewer.
        (str(2**53 + 1), 2**53 + 1),
    ],
)
def test_size_is_read_exactly(size, nbytes):
    assert parse_size(size) == nbytes


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        (-1, "negative"),
        (2**63, "too large"),
        ("9999999 PiB", "too large"),
        (1.5, "not the float"),
        (True, "not the bool"),
        (None, "not the NoneType"),
        ("1.5", "unit missing"),
        ("8 gigs", "Unknown unit 'gigs'"),
        ("80%", "Unknown unit '%'"),
        *((text, "Cannot read") for text in ["", ".", "GiB", "-1", "1,5g", "1e9", "9" * 5000]),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_size_is_refused_with_its_cause(size, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        parse_size(size)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (None, Limit()),
        ("1GiB", Limit(nbytes=1 << 30)),
        (4096, Limit(nbytes=4096)),
        ("80%", Limit(share=0.8)),
        (" 12.5 % ", Limit(share=0.125)),
        ("100%", Limit(share=1.0)),
    ],
)
def test_limit_is_a_size_or_a_share(limit, expected):
    assert parse_limit(limit) == expected


@pytest.mark.parametrize(
    ("limit", "cause"),
    [(0, "allows nothing"), ("0%", "above 0%"), ("100.1%", "at most 100%"), ("%", "Cannot read")],
)
def test_bad_limit_is_refused_with_its_cause(limit, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        parse_limit(limit)


@pytest.mark.parametrize(
    ("nbytes", "text"),
    [(0, "0 B"), (1023, "1023 B"), (1024, "1.0 KiB"), (3 << 29, "1.5 GiB"), (2**62, "4096.0 PiB")],
)
def test_size_is_written_in_binary_units(nbytes, text):
    assert format_size(nbytes) == text


@given(st.integers(0, LARGEST_SIZE))
def test_written_size_reads_back_to_within_its_rounding(nbytes):
    assert parse_size(format_size(nbytes)) == pytest.approx(nbytes, rel=0.05)
