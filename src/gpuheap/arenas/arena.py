"""The host's side of an arena."""

import collections
import contextlib
import operator
import warnings
import weakref
from collections.abc import Iterable
from typing import NamedTuple, Self, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from gpuheap import _core
from gpuheap._base.sizes import Size, format_size, parse_size
from gpuheap.arenas.exposed_blocks import ExposedBlock
from gpuheap.arenas.gate import Gate
from gpuheap.arenas.pages import Pages
from gpuheap.arenas.service import Service
from gpuheap.errors import Error, InvalidArgumentError, OutOfMemoryError


class ArenaStats(NamedTuple):
    """The three counts of failed calls run from the arena's creation or its last reset."""

    live_bytes: int
    live_blocks: int
    held_bytes: int
    failed_mallocs: int
    double_frees: int
    invalid_frees: int


class Arena:
    """Memory for `malloc` and `free` in kernels, and a context manager that closes it.

    Every method first waits for the device. `grow`, `trim`, `reset` and `validate` also need that
    no other thread launches a kernel on the arena meanwhile.
    """

    def __init__(self, heap: _core.Heap, size: Size, *, max_size: Size | None = None) -> None:
        self._heap = heap
        self._exposed = weakref.WeakValueDictionary[int, ExposedBlock]()
        self._reported = 0, 0  # The double and invalid frees that `check` has raised.
        pages = Pages(heap, *self._read_sizes(size, max_size))
        try:
            self._addresses = pages.addresses
            self._service = Service(heap, pages.handle)
            self._gate = Gate(heap, pages, self._service.free)
        finally:
            del pages  # A traceback would keep the pages, and so their memory.
        try:
            with self._gate.first_access():
                self._empty_all()
        except BaseException:
            self._gate.close()
            raise
        _arenas.add(self)

    @property
    def handle(self) -> int:
        """The argument for a kernel's `gpuheap::Arena`. It never changes."""
        return self._gate.open_pages.handle

    @property
    def device(self) -> int:
        return self._heap.device

    @property
    def closed(self) -> bool:
        return self._gate.closed

    def malloc(self, nbytes: Size) -> int:
        """Allocate as a kernel would, and return the pointer."""
        nbytes = parse_size(nbytes)
        with self._gate.access():
            ptr = self._service.malloc(nbytes)
        if nbytes and not ptr:
            stats = self.stats()
            raise OutOfMemoryError(
                f"The arena has no room for {format_size(nbytes)}: {format_size(stats.live_bytes)} "
                f"of its {format_size(stats.held_bytes)} are live. Free blocks, or call grow()."
            )
        return ptr

    def free(self, pointers: SupportsIndex | Iterable[SupportsIndex]) -> None:
        """Free one block or many: all of them or, on an error, none. Zero is ignored.

        Buffers of the blocks become invalid, and a block that has a view goes with the last view.
        On a closed arena this does nothing, so it is safe in `__del__`.
        """
        wanted = [ptr for ptr in _to_pointers(pointers) if ptr]
        with self._gate.access_if_possible() as idle:
            if self.closed:
                return
            if idle:
                self._measure(wanted)
            for ptr, times in collections.Counter(wanted).items():
                self._require_inside(ptr)
                if times > 1:
                    raise InvalidArgumentError(f"The block at {ptr:#x} is named {times} times.")
            unexposed = [ptr for ptr in wanted if not self._free_if_exposed(ptr)]
            (self._service.free if idle else self._gate.queue_frees)(unexposed)

    def buffer(self, ptr: SupportsIndex, *, own: bool = False) -> _core.Buffer:
        """Return a block as a buffer of exactly the bytes that were asked for.

        With `own=True`, the block is freed once its buffers and views are freed or collected.
        """
        address = _to_pointer(ptr)
        with self._gate.access():
            [nbytes] = self._measure([address])
            block = self._exposed.get(address)
            if block is None:
                block = self._exposed[address] = ExposedBlock(address, self._gate.held_pages)
            if own:
                block.free_when_dropped(self._gate.free_soon)
            buffer = block.make_buffer(self._heap, nbytes)
            # The collector or a stream's function has closed the arena meanwhile, before this
            # buffer existed.
            if self.closed:
                block.invalidate()
            return buffer

    def stats(self) -> ArenaStats:
        with self._gate.access():
            census, counters = self._service.census(), self._service.counters()
            live = int(census.nbytes.sum()), int(census.blocks.sum())
            return ArenaStats(*live, self._gate.held_pages.held_bytes, *counters[:3])

    def blocks(self) -> NDArray[np.void]:
        """Return the live blocks by address: an array with the fields `ptr` and `nbytes`."""
        with self._gate.access():
            return self._service.blocks()

    def check(self) -> None:
        """Raise if kernels have freed what was no live block since the last check."""
        with self._gate.access():
            if complaint := self._take_complaint():
                raise InvalidArgumentError(complaint)

    def validate(self) -> None:
        """Raise `gpuheap.Error` if any inner invariant is broken."""
        with self._gate.access():
            if damage := self._service.first_damage():
                slab, fault = damage
                address = self._gate.held_pages.first_slab + slab * _core.SLAB_BYTES
                raise Error(f"The arena's record of the slab at {address:#x} is damaged: {fault}.")

    def grow(self, nbytes: Size) -> None:
        """Add room for `nbytes` more. Blocks and the handle stay where they are."""
        nbytes = parse_size(nbytes)
        with self._gate.access():
            pages = self._gate.held_pages
            self._service.lay_out(offered=list(map(pages.slabs_of, pages.add(nbytes))), withheld=[])

    def trim(self) -> int:
        """Give the heap back every page without a block, and return how many bytes that was.

        Kernels have only what is left, until the arena grows again.
        """
        with self._gate.access():
            pages, in_use = self._gate.held_pages, self._service.census().in_use
            kept = {0}.union(*(pages.pages_under(x.ptr, x.reach) for x in self._exposed.values()))
            idle = [
                page
                for page in pages.slab_pages()
                if page not in kept and not in_use[pages.slabs_of(page)].any()
            ]
            held_before = pages.held_bytes
            self._service.lay_out(offered=[], withheld=list(map(pages.slabs_of, idle)))
            pages.release(idle)
            return held_before - pages.held_bytes

    def reset(self) -> None:
        """Free all blocks at once, and zero the counts of failed calls."""
        with self._gate.access():
            if exposed := list(self._exposed):
                raise InvalidArgumentError(
                    f"The arena cannot be reset while blocks have buffers or views: {len(exposed)} "
                    f"do, such as the one at {exposed[0]:#x}. Free or drop them first."
                )
            complaint = self._take_complaint()
            self._empty_all()
        _warn_of(complaint)

    def close(self) -> None:
        """Give all memory back to the heap, once no view is left, and invalidate the buffers."""
        if self.closed:
            return
        with self._gate.access_if_possible() as idle:
            complaint = self._take_complaint() if idle else None
            self._gate.close()
            for block in list(self._exposed.values()):
                block.invalidate()
        _warn_of(complaint)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        try:
            state = f"{format_size(self._gate.open_pages.held_bytes)} held"
        except InvalidArgumentError:
            state = "closed"
        return f"<gpuheap arena on {self._heap.driver}:{self.device}, {state}>"

    def _read_sizes(self, size: Size, max_size: Size | None) -> tuple[int, int]:
        nbytes = parse_size(size)
        total = _core.open_driver(self._heap.driver, self.device).total_bytes
        if nbytes == 0:
            raise InvalidArgumentError("An arena of 0 bytes could hold nothing.")
        if nbytes > total:
            raise OutOfMemoryError(
                f"An arena of {format_size(nbytes)} does not fit device {self.device}, which has "
                f"{format_size(total)}."
            )
        most = total if max_size is None else parse_size(max_size)
        if most < nbytes:
            raise InvalidArgumentError(
                f"max_size is {format_size(most)}, less than the size of {format_size(nbytes)}."
            )
        return nbytes, min(most, total)

    def _empty_all(self) -> None:
        self._service.lay_out(offered=self._gate.held_pages.slabs(), withheld=[])
        self._service.clear_counters()
        self._gate.forget_frees()
        self._reported = 0, 0

    def _free_if_exposed(self, ptr: int) -> bool:
        block = self._exposed.get(ptr)
        if block is not None:
            block.free_when_dropped(self._gate.free_soon)
            block.invalidate()
        return block is not None

    def _measure(self, pointers: list[int]) -> list[int]:
        sizes = self._service.measure(pointers)
        for ptr, nbytes in zip(pointers, sizes, strict=True):
            if nbytes == 0 or getattr(self._exposed.get(ptr), "invalidated", False):
                self._require_inside(ptr)
                raise InvalidArgumentError(
                    f"No live block of the arena starts at {ptr:#x}. It was freed, or the pointer "
                    "is not the one that malloc returned."
                )
        return sizes

    def _require_inside(self, ptr: int) -> None:
        if ptr in self._addresses:
            return
        for other in list(_arenas):
            if ptr in other._addresses and not other.closed:
                raise InvalidArgumentError(
                    f"The pointer {ptr:#x} belongs to another arena, {other!r}, not to {self!r}."
                )
        raise InvalidArgumentError(f"The pointer {ptr:#x} belongs to no open arena.")

    def _take_complaint(self) -> str | None:
        counters = self._service.counters()
        before, self._reported = self._reported, (counters.double_frees, counters.invalid_frees)
        if self._reported == before:
            return None
        double, invalid = map(operator.sub, self._reported, before)
        return (
            f"Kernels made {double} double and {invalid} invalid frees, the last of "
            f"{counters.last_bad_free:#x}. The arena ignored them."
        )


_arenas: weakref.WeakSet[Arena] = weakref.WeakSet()


def _warn_of(complaint: str | None) -> None:
    if complaint:
        warnings.warn(complaint, RuntimeWarning, stacklevel=3)


def _to_pointers(pointers: SupportsIndex | Iterable[SupportsIndex]) -> list[int]:
    # Arrays of any library come over in one copy, and their scalars become integers.
    plain = pointers.tolist() if hasattr(pointers, "tolist") else pointers
    if isinstance(plain, Iterable) and not isinstance(plain, str | bytes):
        return list(map(_to_pointer, plain))
    return [_to_pointer(plain)]


def _to_pointer(ptr: object) -> int:
    if isinstance(ptr, SupportsIndex) and not isinstance(ptr, bool):
        with contextlib.suppress(TypeError):  # Every array has `__index__`.
            if 0 <= (address := operator.index(ptr)) < 2**64:
                return address
    raise InvalidArgumentError(f"A pointer is an integer from 0 to 2**64 - 1, not {ptr!r}.")
