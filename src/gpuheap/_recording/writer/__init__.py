"""The process that turns the rings of recorded processes into trace files."""
