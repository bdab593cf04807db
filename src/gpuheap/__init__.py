"""One fast GPU heap under unchanged Python programs."""
