"""Text for messages."""

from collections.abc import Iterable


def format_list(items: Iterable[object], *, max_items: int = 20) -> str:
    """Join the first `max_items` of `items` with commas, and count the rest."""
    names = [str(item) for item in items]
    text = ", ".join(names[:max_items]) or "none"
    if len(names) > max_items:
        return f"{text} and {len(names) - max_items} more"
    return text


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or plural, such as "2 cases"."""
    suffix = "" if count == 1 else "s"
    return f"{count} {noun}{suffix}"


def format_shape(shape: Iterable[int]) -> str:
    """Return `shape` in the form "256 x 256 x 32"."""
    return " x ".join(str(size) for size in shape)


def split_list(text: str) -> list[str]:
    """Return the non-empty items of the comma-separated `text`."""
    items = [item.strip() for item in text.split(",")]
    return [item for item in items if item]
