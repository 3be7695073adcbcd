"""How often stopping early decides wrongly, over simulated runs on real per-prompt counts.

usage: python -m benchmarks.stopping [--prompts FILE | --report REPORT] [--trials 1000]
"""

import argparse
import json
import random
from pathlib import Path
from statistics import median

import eaglekit
from benchmarks.timing import EXAMPLE, TARGET, show
from eaglekit.measure.stopping.intervals import Intervals
from eaglekit.recording.stages import stage_ends

K, GAP, LOG, PRECISION = 3, 0.03, 20_000, 0.02


def length(units):
    return 1 + sum(accepted for _, accepted in units) / sum(rounds for rounds, _ in units)


def logs(real):
    """The real prompts, and logs made of them that are harder to sample."""
    generator = random.Random(0)
    large = generator.choices(real, k=LOG)
    stretches = (max(1, round(4 * generator.lognormvariate(0, 1))) for _ in large)
    return {
        f"The {len(real)} prompts": real,
        f"A log of {LOG:,} drawn from them": large,
        "The same, with log-normal lengths": [
            (n * each[0], n * each[1]) for each, n in zip(large, stretches, strict=True)
        ],
        "The same, and 2% are long loops": [(300, 880) if n % 50 == 0 else each for n, each in enumerate(large)],
        "The same, and 5% accept nothing": [(127, 0) if n % 20 == 0 else each for n, each in enumerate(large)],
    }


def stopped(log, most_tokens, generator, is_enough):
    """The prompts that one run uses, and its interval then."""
    order, units = set(), []
    for look, end in enumerate(stage_ends(len(log)), 1):
        while len(order) < end:
            if (index := generator.randrange(len(log))) not in order:
                order.add(index)
                units.append(log[index])
        mean_tokens = sum(map(sum, units)) / end
        low, high = Intervals.at(look, k=K, mean_tokens=mean_tokens, most_tokens=most_tokens).of_length(units, K)
        if is_enough(low, length(units), high):
            break
    return units, low, high


def simulate(name, log, trials):
    generator, truth, most_tokens = random.Random(1), length(log), max(map(sum, log))
    for side, floor in (("above", truth / (1 + GAP)), ("below", truth / (1 - GAP))):
        runs = [
            stopped(log, most_tokens, generator, lambda low, _, high, floor=floor: not low < floor <= high)
            for _ in range(trials)
        ]
        wrong = sum((length(units) >= floor) != (truth >= floor) for units, _, _ in runs) / trials
        held = sum(low <= truth <= high for _, low, high in runs) / trials
        detail = f"the interval holds in {held:.1%}; {median(len(units) for units, _, _ in runs):.0f} prompts"
        show(f"{name}, {side}: wrong, %", 100 * wrong, at_most=1, detail=detail)

    def is_precise(low, value, high):
        return max(value - low, high - value) <= PRECISION * value

    runs = [stopped(log, most_tokens, generator, is_precise) for _ in range(trials // 4)]
    held = sum(low <= truth <= high for _, low, high in runs) / len(runs)
    detail = f"{median(len(units) for units, _, _ in runs):.0f} prompts"
    show(f"{name}, to {PRECISION}: interval holds, %", 100 * held, at_least=95, detail=detail)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--report", type=Path, help="take the counts from this JSON report, of k=3")
    parser.add_argument("--trials", type=int, default=1000)
    arguments = parser.parse_args()
    if arguments.report:
        report = json.loads(arguments.report.read_text())
    else:
        report = eaglekit.validate(TARGET, EXAMPLE, prompts=eaglekit.Prompts(file=arguments.prompts)).to_dict()
    real = [(each["drafts"], each["accepted"]) for each in report["acceptance"]["requests"]]
    for name, log in logs(real).items():
        simulate(name, log, arguments.trials)


if __name__ == "__main__":
    main()
