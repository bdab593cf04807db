"""Shows what the analysis found, with one module for each format."""
