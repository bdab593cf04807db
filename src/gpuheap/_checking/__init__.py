"""The checker's part in Python: starting it, and making findings of what it has seen."""
