"""Put cases through a real engine, store its outcomes, and print where eaglekit disagrees.

usage: python -m tests.references.generated ENGINE [--heads] [--seeds FIRST COUNT] [--case NAME]...
           [--untried SEED] [--again]

`--heads` chooses the cases of MTP heads. With no cases named, it takes the stored cases.
A case runs only if its files or its command have changed.
"""

import argparse
import itertools
import os
import random
import sys
import tempfile
from pathlib import Path

import torch

from tests.engines.real.engines import ENGINES
from tests.references.generated.cases import Case
from tests.references.generated.comparison import OUTCOMES, claims, disagreement, predicted, run_claim
from tests.references.generated.heads import HeadCase, head_claims, head_disagreement
from tests.references.generated.outcomes import FOLDER, case_names, read_outcomes, untried_traits, write_outcomes

_MOST_TRAITS = 4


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
            print(
                f"DIFFERS  {claim.key}: {problem}",
                *(each.message for each in claim.findings),
                sep="\n           ",
                flush=True,
            )
        else:
            print(f"agrees   {claim.key}: {claim.verdict} {run.get('counters', '')} {claim.as_trained}", flush=True)
    return agrees


def packed(traits, engine, first_seed, root):
    """Few cases that have these traits. One joins a case that runs, if eaglekit says that it changes nothing there."""
    left, seeds = list(traits), itertools.count(first_seed)
    alone = {name: predicted(Case.alone(name, engine), engine, root) for name in left}
    exact = [name for name in left if Case.alone(name, engine).is_exact]
    harmless = [name for name in exact if alone[name] == ("fine", [])]
    left.sort(key=harmless.__contains__)
    while left:
        leading = left.pop(0)
        case = Case.alone(leading, engine, next(seeds))
        if leading in exact and alone[leading] and OUTCOMES.get(alone[leading][0]) == "ran":
            fitting = [name for name in harmless if name in left]
            for name in random.Random(f"{engine} {case}").sample(fitting, len(fitting)):
                has_room = len(case.trait_names) < _MOST_TRAITS and case.admits(name, engine)
                if has_room and predicted(case.with_trait(name), engine, root) == alone[leading]:
                    case = case.with_trait(name)
                    left.remove(name)
        yield case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--heads", action="store_true")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 0), metavar=("FIRST", "COUNT"))
    parser.add_argument("--case", action="append", default=[])
    parser.add_argument("--untried", type=int, metavar="SEED", help="the traits that no stored case has shown")
    parser.add_argument("--again", action="store_true", help="run even what has not changed")
    parser.add_argument("--outcomes", type=Path, default=FOLDER)
    arguments = parser.parse_args()
    engine, (first, count) = ENGINES[arguments.engine], arguments.seeds
    kind, table = (HeadCase, f"heads-{engine.name}") if arguments.heads else (Case, engine.name)
    runs = read_outcomes(table, arguments.outcomes)
    torch.set_num_threads(1)
    root = Path(tempfile.mkdtemp(prefix="cases-"))
    os.environ["EAGLEKIT_CACHE"] = str(root / "cache")
    cases = [kind.drawn(seed, engine.name) for seed in range(first, first + count)]
    cases += map(kind.named, arguments.case)
    if arguments.untried is not None and not arguments.heads:
        cases += packed(untried_traits(engine.name, runs), engine.name, arguments.untried, root)
    elif not cases:
        cases = list(map(kind.named, case_names(runs)))

    agreed = 0
    with engine.imported(os.environ[engine.variable], root) as run_command:
        for case in cases:
            agreed += compare(case, engine, run_command=run_command, runs=runs, root=root, again=arguments.again)
            write_outcomes(table, runs, arguments.outcomes)
    print(f"{agreed} of {len(cases)} cases agree with {engine.name}. Their files and the logs are in {root}.")
    return agreed != len(cases)


if __name__ == "__main__":
    sys.exit(main())
