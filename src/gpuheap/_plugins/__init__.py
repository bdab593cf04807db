"""The IPython extension and the pytest plugin."""
