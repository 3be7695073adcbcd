"""The engines' outcomes, one line for each case and form."""

import json
from pathlib import Path

from tests.references.generated.cases import Case
from tests.references.generated.traits import TRAITS

FOLDER = Path(__file__).with_name("outcomes")


def read_outcomes(engine, folder=FOLDER):
    path = folder / f"{engine}.jsonl"
    runs = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {f"{run['case']} {run['form']}": run for run in runs}


def write_outcomes(engine, runs, folder=FOLDER):
    folder.mkdir(exist_ok=True)
    (folder / f"{engine}.jsonl").write_text("".join(json.dumps(run) + "\n" for run in runs.values()))


def case_names(runs):
    return list(dict.fromkeys(run["case"] for run in runs.values()))


def tried_traits(runs):
    """A trait has not been tried where another one may have stopped the engine first, or blurred its counters."""
    tried = set()
    for run in runs.values():
        case = Case.named(run["case"])
        if len(case.trait_names) == 1 or (case.is_exact and (run["form"], run["outcome"]) == ("as-is", "ran")):
            tried.update(case.trait_names)
    return tried


def untried_traits(engine, runs):
    tried = tried_traits(runs)
    return [name for name, trait in TRAITS.items() if trait.suits(engine) and name not in tried]
