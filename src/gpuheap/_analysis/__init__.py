"""From a recording to answers: who held the memory, and what looks wrong."""
