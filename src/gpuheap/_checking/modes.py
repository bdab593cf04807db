"""How closely to check. As text, a mode travels to child processes."""

from typing import NamedTuple

from gpuheap.errors import InvalidArgumentError


class Mode(NamedTuple):
    precise: bool = False
    guard: bool = False
    guard_before: bool = False

    def __str__(self) -> str:
        chosen = [word for word, on in zip(_WORDS, self, strict=True) if on]
        return ",".join(chosen) or "default"


_WORDS = "precise", "guard", "guard-before"


def parse_mode(choice: object) -> Mode:
    """Take True, or words such as "precise,guard"."""
    if choice is True:
        return Mode()
    words = {word.strip().lower() for word in choice.split(",")} if isinstance(choice, str) else ()
    if not words or set(words) - {*_WORDS, "default", "1"}:
        raise InvalidArgumentError(
            f"Unknown mode of checking {choice!r}. Use 'default', 'precise', 'guard' or "
            "'guard-before', or two of them with a comma."
        )
    mode = Mode(*(word in words for word in _WORDS))
    if mode.guard and mode.guard_before:
        raise InvalidArgumentError(
            "A block can lie against only one guard. Check once with guard and once with "
            "guard-before."
        )
    return mode
