"""Put cases through a real engine, store its outcomes, and print where eaglekit disagrees.

usage: python -m tests.references.generated ENGINE [--heads] [--seeds FIRST COUNT] [--case NAME]...
           [--untried] [--again]

`--heads` chooses the cases of MTP heads. With no cases named, it takes the stored cases.
A case runs only if its files or its command have changed.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch

from tests.engines.real.engines import ENGINES
from tests.references.generated.cases import Case
from tests.references.generated.comparison import claims, disagreement, run_claim
from tests.references.generated.heads import HeadCase, head_claims, head_disagreement
from tests.references.generated.outcomes import FOLDER, case_names, read_outcomes, untried_traits, write_outcomes


def compare(case, engine, *, run_command, runs, root, again):
    """Says whether they agree."""
    claims_of, differs = (head_claims, head_disagreement) if isinstance(case, HeadCase) else (claims, disagreement)
    found = claims_of(case, engine.name, root)
    if not found:
        print(f"UNREAD   {case}")
    elif found[-1].form == "as-is":
        runs.pop(f"{case} converted", None)
    agrees = bool(found)
    for claim in found:
        if again or runs.get(claim.key, {}).get("given") != claim.fingerprint:
            runs[claim.key] = run_claim(run_command, claim)
        run = runs[claim.key]
        problem = differs(claim, run)
        agrees = agrees and not problem
        if problem:
            print(f"DIFFERS  {claim.key}: {problem}", *claim.messages, sep="\n           ", flush=True)
        else:
            print(f"agrees   {claim.key}: {claim.verdict} {run.get('counters', '')} {claim.as_trained}", flush=True)
    return agrees


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--heads", action="store_true")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 0), metavar=("FIRST", "COUNT"))
    parser.add_argument("--case", action="append", default=[])
    parser.add_argument("--untried", action="store_true", help="each trait alone that no stored case has shown")
    parser.add_argument("--again", action="store_true", help="run even what has not changed")
    parser.add_argument("--outcomes", type=Path, default=FOLDER)
    arguments = parser.parse_args()
    engine, (first, count) = ENGINES[arguments.engine], arguments.seeds
    kind, table = (HeadCase, f"heads-{engine.name}") if arguments.heads else (Case, engine.name)
    runs = read_outcomes(table, arguments.outcomes)
    cases = [kind.drawn(seed, engine.name) for seed in range(first, first + count)]
    cases += map(kind.named, arguments.case)
    if arguments.untried and not arguments.heads:
        cases += [Case.alone(trait, engine.name) for trait in untried_traits(engine.name, runs)]
    cases = cases or list(map(kind.named, case_names(runs)))

    torch.set_num_threads(1)
    root = Path(tempfile.mkdtemp(prefix="cases-"))
    os.environ["EAGLEKIT_CACHE"] = str(root / "cache")
    agreed = 0
    with engine.imported(os.environ[engine.variable], root) as run_command:
        for case in cases:
            agreed += compare(case, engine, run_command=run_command, runs=runs, root=root, again=arguments.again)
            write_outcomes(table, runs, arguments.outcomes)
    print(f"{agreed} of {len(cases)} cases agree with {engine.name}. Their files and the logs are in {root}.")
    return agreed != len(cases)


if __name__ == "__main__":
    sys.exit(main())
