"""Analyses a recording: who held the memory, and what looks wrong. It prints nothing."""
