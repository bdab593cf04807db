"""Puts gpuheap into other tools: the IPython extension and the pytest plugin."""
