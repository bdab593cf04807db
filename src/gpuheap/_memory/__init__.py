"""The Python side of a heap: the public classes over `_core`, and reclaiming memory."""
