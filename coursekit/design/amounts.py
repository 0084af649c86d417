"""A price or a power as people write it: `25.000 €`, `$1.2M`, `0.9 kW`, or `25` under the heading `Price (k$)`."""

import re
from dataclasses import dataclass

from coursekit.errors import InputError
from coursekit.spreadsheets import Row
from coursekit.textfiles import UNREADABLE

NAMES = {"price": "prices?|pricing|costs?", "watts": "watts?|wattage|power|tdp|k?w"}
EACH = r"(?:per |/ ?)?(?:unit|item|piece|pcs?|each|ea)"

_CURRENCIES = {
    "USD": r"us ?\$|\$|dollars?",
    "EUR": "€|euros?",
    "GBP": "£|pounds?",
    "JPY or CNY": "[¥￥]",
    "JPY": "yen|円",
    "CNY": "rmb|yuan|元",
    "INR": "₹|rupees?",
    "KRW": "₩",
}
_CODES = (
    "USD|EUR|GBP|JPY|CNY|INR|KRW|CHF|CAD|AUD|NZD|SGD|HKD|TWD|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|AED|SAR|ILS|TRY|RUB"
)
_SCALES = {
    "price": {
        r"k|thousands?|tsd|[x×]? ?['’]?(?:1[,. ]?)?000['’]?s?": 1e3,
        "(?-i:M)|mn|mio|millions?": 1e6,
        "cents?|¢": 0.01,
    },
    "watts": {"w|watts?": 1.0, "kw|kilowatts?": 1e3, "(?-i:mW)|milliwatts?": 1e-3},
}
_PLAIN_WORDS = (
    f"{EACH}|in|of|net|list|quoted|our|typical|typ|max|maximum|rated|draw|consumption|"
    r"(?:ex|excl?|incl?)\.? (?:vat|tax)"
)
_AMOUNT = re.compile(r"(\D*?)([+\-−]?[.,]?\d(?:[\d.,'’_\s]*\d)?(?:e[+-]?\d+)?)(?:[.,][-–]{0,2})?(\D*)", re.IGNORECASE)


@dataclass(frozen=True)
class Unit:
    """What the words round a number say."""

    scale: float | None = None
    currency: str = ""

    def __or__(self, wider: "Unit") -> "Unit":
        """A cell's own scale stands before its heading's."""
        return Unit(self.scale or wider.scale, one_currency(self.currency, wider.currency))


def one_currency(first: str, second: str) -> str:
    # A dollar sign or a yen sign may stand for the code that is written elsewhere.
    if first and second and first not in second and second not in first:
        raise InputError(
            f"it has both {second} and {first}, and nothing is converted. Give every price in one currency."
        )
    return first or second


def unit_of(words: str, kind: str) -> Unit | None:
    """None if any of the words is not understood, as in `per port`."""
    found, rest = currencies_in(words) if kind == "price" else ([], words)
    if found:
        rest = re.sub(r"(?<![/\w])(?<!/ )(?<!per )m\b", "M", rest)  # millions, as in £1.2m, but not a metre
    scales = []
    for pattern, scale in _SCALES[kind].items():
        rest, count = re.subn(_whole(pattern), " ", rest, flags=re.IGNORECASE)
        scales += [scale] * bool(count)
    rest = re.sub(_whole(f"{NAMES[kind]}|{_PLAIN_WORDS}"), " ", rest, flags=re.IGNORECASE)
    if kind == "watts" and len(scales) == 2 and re.match("watts?", words, re.IGNORECASE):
        scales = scales[1:]  # as in "Watts (kW)"
    if re.search(rf"[^\s()\[\],.:'*{UNREADABLE}]", rest) or len(scales) > 1 or len(found) > 1:
        return None
    return Unit(scales[0] if scales else None, found[0] if found else "")


def currencies_in(words: str) -> tuple[list[str], str]:
    """The currencies that are named, and the other words."""
    code = rf"(?:(?<![a-z])|(?<=\b[km]))({_CODES})(?![a-z])"
    found = [each.upper() for each in re.findall(code, words, re.IGNORECASE)]
    words = re.sub(code, " ", words, flags=re.IGNORECASE)
    for currency, signs in _CURRENCIES.items():
        words, count = re.subn(signs, " ", words, flags=re.IGNORECASE)
        found += [currency] * bool(count and not found)
    return list(dict.fromkeys(found)), words


def split(cell: str, kind: str) -> tuple[str, Unit] | None:
    """A cell's number, still as it was written, and its unit."""
    parts = _AMOUNT.fullmatch(cell)
    unit = unit_of(f"{parts[1]} {parts[3]}", kind) if parts else None
    return (parts[2], unit) if parts and unit else None


def readings(number: str) -> dict[str, float]:
    """The number's value under each decimal mark that could be its own."""
    found = {}
    for mark, other in (".,", ",."):
        if re.search(rf"\{mark}.*[.,]|\{other}(?!\d{{3}}(?!\d))|^\D?(?:0|\d{{4,}})?\{other}", number):
            continue
        try:
            found[mark] = Row("", 0, {"": number}, mark).number("")
        except InputError:
            continue
    return found


def amount(cell: str, kind: str, stated: Unit, mark: str = "") -> tuple[float, str]:
    """A cell's value and currency. `stated` is what its heading says, and `mark` the decimal mark, if it is known."""
    if not (parts := split(cell, kind)) or not (values := readings(parts[0])):
        example = "25000, $25k or 25.000,50 €" if kind == "price" else "900, 900 W or 0.9 kW"
        raise InputError(f"it must be a number for one item, such as {example}, not {cell[:40]!r}.")
    unit = parts[1] | stated
    if len(set(values.values())) > 1:
        # Such as 25.000. Sums of money are not written to three decimals, unless they count thousands or millions.
        is_sum = kind == "price" and not unit.scale
        if is_sum and ("," in parts[0] or unit.currency == "EUR") and (unit.currency or not mark):
            mark = "." if "," in parts[0] else ","
        if not mark:
            raise InputError(f"{cell[:40]} could be {values['.']:g} or {values[',']:g}. Write it without grouping.")
        values = {mark: values[mark]}
    return float(f"{next(iter(values.values())) * (unit.scale or 1):.15g}"), unit.currency


def _whole(words: str) -> str:
    return rf"(?<![^\W_])(?:{words})(?![^\W_])"
