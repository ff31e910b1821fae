"""Filling the templates. Whatever is put into one stays text."""

import math
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from bids_odfglow import __version__
from bids_odfglow.reports import verdicts
from bids_odfglow.reports.tables import METHOD_NAMES, number


def render(template: str, **content: object) -> str:
    return _environment().get_template(template).render(content)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("bids_odfglow.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"shown": _shown, "number": number}
    environment.globals |= {
        "version": __version__,
        "METHOD_NAMES": METHOD_NAMES,
        "SLOPPY": verdicts.SLOPPY,
    }
    return environment


def _shown(value: float | None, form: str) -> str:
    return "n/a" if value is None or math.isnan(value) else format(value, form)
