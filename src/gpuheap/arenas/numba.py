"""`malloc` and `free` for Numba's CUDA kernels. An arena's handle and a pointer are integers."""

from pathlib import Path
from typing import Any

from numba import cuda
from numba.cuda import types
from numba.cuda.core.ir_utils import alias_func_extensions
from numba.cuda.extending import intrinsic
from numba.cuda.np.arrayobj import np_cfarray
from numba.cuda.typing.npydecl import parse_dtype, parse_shape

from gpuheap._base.paths import get_include

__all__ = ["array_at", "free", "malloc"]

_HEADER = Path(get_include(), "gpuheap", "device.cuh")

# Numba takes no include path for one source. The header finds its parts beside itself.
_SOURCE = cuda.CUSource(
    f"""
    #include "{_HEADER}"
    using gpuheap::device::u64;

    extern "C" __device__ u64 gpuheap_arena_malloc(u64 arena, u64 nbytes) {{
      return reinterpret_cast<u64>(gpuheap::Arena(arena).malloc(nbytes));
    }}

    extern "C" __device__ void gpuheap_arena_free(u64 arena, u64 ptr) {{
      gpuheap::Arena(arena).free(reinterpret_cast<void*>(ptr));
    }}
    """,
    name="gpuheap_arena.cu",
)

# Pointers are signed, because Numba makes a float of an unsigned integer plus a signed one.
malloc = cuda.declare_device("gpuheap_arena_malloc", "int64(int64, int64)", _SOURCE, abi="c")
free = cuda.declare_device("gpuheap_arena_free", "void(int64, int64)", _SOURCE, abi="c")


@intrinsic  # type: ignore[untyped-decorator]
def array_at(typing_context: Any, ptr: Any, shape: Any, dtype: Any) -> Any:
    """Return the memory at `ptr` as a C-ordered array, which does not own it."""
    dimensions, element = parse_shape(shape), parse_dtype(dtype)
    if not isinstance(ptr, types.Integer) or dimensions is None or element is None:
        return None
    array = types.Array(element, dimensions, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))
        return np_cfarray(context, builder, array(types.voidptr, shape), [pointer, arguments[1]])

    return array(types.int64, shape, dtype), generate


def _count_as_argument(name: str, arguments: Any, aliases: Any, of_arguments: set[str]) -> None:
    of_arguments.add(name)


# Numba drops the stores to an array that a kernel does not read again, unless the array is an
# argument. So the result of `array_at` is declared to be one. Numba's own `carray` lacks that.
alias_func_extensions["array_at", __name__] = _count_as_argument
