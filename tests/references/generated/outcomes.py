"""The engines' outcomes, one line for each case and form."""

import json
from pathlib import Path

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
