"""Write sizes and times for people to read."""


def size(count: float) -> str:
    """Write a number of bytes, as in "1.50 MB"."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.2f} {'KMG'[power - 1]}B" if power else f"{count:.0f} B"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"
