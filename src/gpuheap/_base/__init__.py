"""What every other package may use: settings, sizes, drivers, and care for forks and exits."""
