"""Ways to show what the analysis found. One module a format."""
