"""Recognizes the lines that a spreadsheet has beside its data: totals, and units under the header."""

import re

_LABEL_END = r"( ?\(.*\))?[\W\d_]*(rows?|items?|records?|examples?)?\W*"  # as in "Total (USD)" or "Total: 12 rows"
_TOTAL = re.compile(rf"[\W_]*(\w+[ -]|sub)?totals?( [^\W\d]+)?{_LABEL_END}", re.IGNORECASE)
_OTHER_LABEL = re.compile(  # a total only in a row's first cell, since these are likelier to be data
    r"[\W_]*(totale[sn]?|totaal|totalt|sum|summe|summa|suma|somme|gesamt(summe|ergebnis)?|insgesamt|zwischensumme"
    rf"|razem|итого|всего|[合总總小][计計]|総計|합계|average|avg|mean|median|count){_LABEL_END}",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"[\W\d_]*([^\W\d_]{1,5}\W*)?|[A-Z]{3} ?[\W\d]+|=.*")  # with any short unit, or a formula
_UNIT = re.compile(
    r"[(\[][^\d()\[\]]{1,24}\d?[)\]]|[-\u2013\u2014:=]+|[%‰$€£¥#]|°[CF]?|n/a"
    r"|units?|(free )?text|str(ing)?|int(eger)?\d*|float\d*|double|num(ber|eric)|bool(ean)?|object|json|date|percent"
    r"|usd|eur|gbp|chf|jpy|[km]g|[kcm]m(/h)?|m/s|ml|ms|sec(onds)?|min(utes)?|hours|days|years|[kmg]i?b|kwh|pcs"
    r"|tokens|chars|characters|words|points",
    re.IGNORECASE,
)
_LETTER_UNIT = re.compile(r"[smghlKVAW]")  # alone, these are as likely to be a quiz's answers
_LONGEST_CELL = 48
UNITS_ROWS = 2  # how far under the header units are looked for


def _is_total(cells: list[str]) -> bool:
    if any(cell.endswith("?") for cell in cells):
        return False
    has_label = bool(_OTHER_LABEL.fullmatch(cells[0]))
    for cell in cells[1:] if has_label else cells:
        if _TOTAL.fullmatch(cell):
            has_label = True
        elif cell.isalpha() or not _FIGURE.fullmatch(cell):
            return False
    return has_label


def _is_units(cells: list[str], has_blanks: bool) -> bool:
    units = [cell for cell in cells if _UNIT.fullmatch(cell)]
    letters = [cell for cell in cells if _LETTER_UNIT.fullmatch(cell)]
    return len(units) + len(letters) == len(cells) and bool(units or has_blanks)


def summary_kind(cells: list[str], number: int) -> str | None:
    """Says what a row looks like if that is not an example. `number` counts the rows under the header, from 1."""
    if max(map(len, cells)) > _LONGEST_CELL:
        return None
    filled = [cell.strip() for cell in cells if cell.strip()]
    if _is_total(filled):
        return "a total"
    if number <= UNITS_ROWS and _is_units(filled, has_blanks=len(filled) < len(cells)):
        return "a line of units"
    return None
