"""The basics that every other package may use. They know nothing of heaps or libraries."""
