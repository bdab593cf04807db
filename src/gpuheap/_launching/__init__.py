"""Putting a program on the heap: from inside with `install`, or as a child of the command."""
