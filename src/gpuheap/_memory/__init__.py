"""Heaps, views and sharing, and what happens when memory runs short."""
