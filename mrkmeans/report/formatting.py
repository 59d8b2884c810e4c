"""Number and text formatting for the summary and the HTML pages."""

import math

# Names and values are truncated to this many characters, which bounds the size of a page.
MAX_NAME_LENGTH = 48


def format_number(value: float, digits: int = 4) -> str:
    """Format with `digits` significant digits, but keep all integer digits below 10¹². NaN becomes a dash."""
    if value != value:
        return "–"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value + 0:.{digits}g}"


def format_rounded_number(value: float, digits: int = 4) -> str:
    """Format as `format_number` does, but also round the integer part to `digits` significant digits."""
    return format_number(float(f"{value:.{digits}g}"), digits)


def format_percent(fraction: float) -> str:
    """Format as an integer percentage, with one decimal where that would round to 0% or 100%."""
    if math.isnan(fraction):
        return "–"
    fraction = min(max(round(float(fraction), 9), 0.0), 1.0) + 0
    if 0 < fraction < 0.0005 or 0.9995 <= fraction < 1:
        return "<0.1%" if fraction < 0.5 else ">99.9%"
    return f"{fraction:.1%}" if 0 < fraction < 0.0095 or 0.995 <= fraction < 1 else f"{fraction:.0%}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def truncate_text(text: str, max_length: int = MAX_NAME_LENGTH) -> str:
    return text if len(text) <= max_length else text[:max_length] + "…"
