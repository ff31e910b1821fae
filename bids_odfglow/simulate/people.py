"""Who is in a simulated cohort, and the tables that say so."""

import csv
import io
import json
from dataclasses import dataclass
from itertools import count, cycle, islice

import numpy as np

from bids_odfglow.simulate.options import CohortSettings

KINSHIP = {"MZ": 0.9, "DZ": 0.5, "NotTwin": 0.5}
"""The share of anatomical variance that the members of each kind of family have in common."""

_FAMILIES = (("MZ", 2), ("DZ", 2), ("NotTwin", 2), ("NotTwin", 1), ("NotTwin", 1))
_COLUMNS = {
    "sex": {"Description": "Simulated sex", "Levels": {"F": "female", "M": "male"}},
    "age": {"Description": "Simulated age, which has no effect on the images", "Units": "year"},
    "family_id": {"Description": "Members of a family share part of their anatomy"},
    "zygosity": {
        "Description": "The kind of family",
        "Levels": {"MZ": "identical twins", "DZ": "fraternal twins", "NotTwin": "no twins"},
    },
}


@dataclass(frozen=True)
class Person:
    index: int
    label: str
    male: bool
    age: int
    family: int
    zygosity: str
    short: bool

    @property
    def kinship(self) -> float:
        return KINSHIP[self.zygosity]


def draw_people(settings: CohortSettings) -> list[Person]:
    """Nearly as many males as females. As in HCP, twins are of one sex."""
    random, total = np.random.default_rng((settings.seed, 0)), settings.participants
    kinds = cycle(_FAMILIES if settings.families else _FAMILIES[-1:])
    members = ((family, kind) for family, (kind, size) in zip(count(), kinds) for _ in range(size))
    short = random.permutation(total) < round(settings.short_share * total)
    people: list[Person] = []
    lead = 0
    for index, (family, zygosity) in enumerate(islice(members, total)):
        # Whichever sex is behind comes next, and a coin settles a tie.
        male, age = bool(lead + random.uniform(-0.5, 0.5) < 0), int(random.integers(22, 37))
        if people and people[-1].family == family and zygosity != "NotTwin":
            male, age = people[-1].male, people[-1].age
        lead += 1 if male else -1
        number = f"{index + 1:0{max(2, len(str(total)))}}"
        label = str(900_001 + index) if settings.layout == "hcp" else number
        people.append(Person(index, label, male, age, family, zygosity, bool(short[index])))
    return people


def people_tables(people: list[Person], settings: CohortSettings) -> dict[str, str]:
    """The text of each file that describes the participants, by its name."""
    if settings.layout == "hcp":
        public = [{"Subject": p.label, "Gender": "FM"[p.male], "Age": _band(p.age)} for p in people]
        restricted = [
            {
                "Subject": p.label,
                "Age_in_Yrs": str(p.age),
                "ZygositySR": {"DZ": "NotMZ"}.get(p.zygosity, p.zygosity),
                "ZygosityGT": "" if p.zygosity == "NotTwin" else p.zygosity,
                "Family_ID": _family(p),
            }
            for p in people
        ]
        return {"unrestricted.csv": _table(public, ","), "restricted.csv": _table(restricted, ",")}
    rows = [
        {"participant_id": f"sub-{p.label}", "sex": "FM"[p.male], "age": str(p.age)}
        | ({"family_id": _family(p), "zygosity": p.zygosity} if settings.families else {})
        for p in people
    ]
    described = {name: column for name, column in _COLUMNS.items() if name in rows[0]}
    return {
        "participants.tsv": _table(rows, "\t"),
        "participants.json": json.dumps(described, indent=2) + "\n",
    }


def _family(person: Person) -> str:
    return f"family{person.family + 1}"


def _band(age: int) -> str:
    return "22-25" if age < 26 else "26-30" if age < 31 else "31-35" if age < 36 else "36+"


def _table(rows: list[dict[str, str]], delimiter: str) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
