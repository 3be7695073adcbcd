"""Fit the model of the speed-up to published measurements, and give its error with each source held out.

usage: python -m benchmarks.speedup [CSV]
"""

import argparse
import csv
import json
import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.timing import ROOT, show
from eaglekit.drafters.layouts.sizes import configured_cost
from eaglekit.drafters.spec.cost import DraftCost, mtp_cost, target_cost
from eaglekit.drafters.spec.target import Target, describe_target
from eaglekit.io.fields import Fields
from eaglekit.measure.gpus import choose_hardware
from eaglekit.measure.roofline import Constants, Round, Server, Speedup, plain_rate, speedup

DATA = ROOT.parent / "shared" / "speedups" / "speedups.csv"
USUAL_CONTEXT = "150+500"  # tokens of prompt and answer, where a source states none
TREE_WIDTH = 10  # of the only trees in the data
# Round guesses. The fit starts from them, and is drawn weakly to them where the data say little.
START = Constants(layer_seconds=5e-5, round_seconds=1e-3, dense_tile=256, expert_tile=16, fresh_routing=0.7, spread=1)
PULL = 0.5
RATE_WEIGHT = 0.5  # of an error in plain decoding's own rate, beside one in the speed-up
SMALL_ERROR = 0.05  # larger ones count by their size, not its square, so that a few wild rows do not decide
COVERED = 0.85  # the range's aim on the fitted sources; a new source strays further


def shape(model_type: str, layers: int, width: int, mlp: int, heads: int, kv_heads: int, **more: object) -> dict:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp, "vocab_size": 151936}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    return {"model_type": model_type, **sizes, **attention, **more}


def experts(count: int, chosen: int, size: int) -> dict:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": size}


# The sizes in each model's config, from memory. Their counts of parameters are tested against the models' names.
LATENT = {"q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
GLM = {"vocab_size": 154880, "n_shared_experts": 1, "first_k_dense_replace": 1, **LATENT, **experts(64, 4, 1536)}
LINEAR = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
HYBRID = shape("qwen3_5_text", 64, 5120, 17408, 24, 4, head_dim=256, vocab_size=248320, **LINEAR)
TARGETS = {
    "Qwen3-4B": shape("qwen3", 36, 2560, 9728, 32, 8, tie_word_embeddings=True),
    "Qwen3-8B": shape("qwen3", 36, 4096, 12288, 32, 8),
    "Llama-3.1-8B": shape("llama", 32, 4096, 14336, 32, 8, vocab_size=128256),
    "Qwen3-Coder-30B-A3B": shape("qwen3_moe", 48, 2048, 6144, 32, 4, **experts(128, 8, 768)),
    "Qwen3-235B-A22B": shape("qwen3_moe", 94, 4096, 12288, 64, 4, **experts(128, 8, 1536)),
    "GLM-4.7-Flash": shape("glm4_moe_lite", 47, 2048, 10240, 20, 20, **GLM),
    "Qwen3.6-27B": HYBRID,
    "Qwen3.8-27B": HYBRID,
}
BLOCK_LAYERS = {"Qwen3-Coder-30B-A3B": 8}  # DFlash's other drafters have 5


def read_target(config: dict, dtype: str = "") -> Target:
    quantization = {"quantization_config": {"quant_method": "fp8"}} if dtype == "fp8" else {}
    return describe_target("target", Fields(config | quantization))


@cache
def draft_cost(name: str, method: str) -> DraftCost:
    """A drafter is taken to have layers as wide as its target's, with 8 kv heads."""
    target = read_target(TARGETS[name])
    if method == "mtp":
        return mtp_cost(target)
    layers = BLOCK_LAYERS.get(name, 5) if method == "dflash" else 1
    mlp = TARGETS[name]["intermediate_size"]
    config = shape("qwen3", layers, target.hidden_size, mlp, 32, 8, vocab_size=target.vocab_size)
    config |= {"dflash_config": {}} if method == "dflash" else {"draft_vocab_size": 32000}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return configured_cost(folder, target)


@dataclass(frozen=True)
class Row:
    source: str
    choice: tuple[str, ...]  # the same for rows that differ only in k or the tree
    server: Server
    draft: DraftCost
    round: Round
    concurrency: int
    speedup: float
    plain_rate: float

    def estimate(self, constants: Constants) -> Speedup:
        return speedup(self.server, self.draft, self.round, self.concurrency, constants=constants)

    def log_error(self, constants: Constants) -> float:
        return math.log(self.estimate(constants).value / self.speedup)

    def rate_log_error(self, constants: Constants) -> float:
        return math.log(plain_rate(self.server, self.concurrency, constants=constants) / self.plain_rate)


def read_row(cells: dict[str, str]) -> Row:
    target = target_cost(read_target(TARGETS[cells["target"]], cells["dtype"]))
    method, _, tree = cells["method"].partition(" ")
    prompt, answer = map(int, (cells["context"] or USUAL_CONTEXT).split("+"))
    length, width = float(cells["acceptance_length"]), TREE_WIDTH if tree else 1
    return Row(
        source=cells["source"],
        choice=tuple(cells[key] for key in ("target", "method", "workload", "concurrency", "drafter")),
        server=Server(target, choose_hardware(target, cells["gpu"], int(cells["tp"])), prompt, answer),
        draft=draft_cost(cells["target"], method),
        round=Round(int(cells["k"]), int(cells["verified_tokens"]), length, width),
        concurrency=int(cells["concurrency"]),
        speedup=float(cells["speedup"]),
        plain_rate=float(cells["baseline_tok_s"]),
    )


def read_rows(path: Path) -> list[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        table = list(csv.DictReader(file))
    return [read_row(cells) for cells in table if cells["acceptance_length"] and "not fitted" not in cells["note"]]


def source_weights(rows: Sequence[Row]) -> np.ndarray:
    """A source's rows share their faults, so it counts only as the root of their number."""
    counts = Counter(row.source for row in rows)
    weights = np.array([counts[row.source] ** -0.5 for row in rows])
    return weights / weights.mean()


@cache
def fit_times(rows: tuple[Row, ...]) -> Constants:
    """All but the spread, by reweighted Gauss-Newton steps on the constants' logs."""
    weights = np.concatenate([source_weights(rows), RATE_WEIGHT * source_weights(rows)])

    def constants(logs: np.ndarray) -> Constants:
        return Constants(*np.exp(logs).tolist(), spread=START.spread)

    def errors(logs: np.ndarray) -> np.ndarray:
        tried = constants(logs)
        return np.array([row.log_error(tried) for row in rows] + [row.rate_log_error(tried) for row in rows])

    logs = start = np.log(astuple(START)[:-1])
    identity = np.eye(len(start))
    for _ in range(30):
        found = errors(logs)
        slopes = np.array([(errors(logs + 1e-5 * axis) - found) / 1e-5 for axis in identity])
        weighted = slopes * weights / np.hypot(found, SMALL_ERROR)
        step = np.linalg.solve(weighted @ slopes.T + PULL * identity, weighted @ found + PULL * (logs - start))
        logs = logs - step.clip(-0.5, 0.5)
        if abs(step).max() < 1e-3:
            break
    return constants(logs)


def without(rows: list[Row], source: str) -> list[Row]:
    return [row for row in rows if row.source != source]


def fit(rows: list[Row]) -> Constants:
    """The spread comes from each source's errors under a fit to the others."""
    others = {source: fit_times(tuple(without(rows, source))) for source in {row.source for row in rows}}
    needed = []
    for row in rows:
        estimate = row.estimate(replace(others[row.source], spread=1))
        needed.append(abs(row.log_error(others[row.source])) / math.log(estimate.value / estimate.low))
    order = np.argsort(needed)
    shares = np.cumsum(source_weights(rows)[order]) / len(rows)
    return replace(fit_times(tuple(rows)), spread=needed[order[np.searchsorted(shares, COVERED)]])


@dataclass(frozen=True)
class Outcome:
    row: Row
    estimate: Speedup
    rate_error: float

    @property
    def error(self) -> float:
        return self.estimate.value / self.row.speedup - 1

    @property
    def is_covered(self) -> bool:
        return self.estimate.low <= self.row.speedup <= self.estimate.high


def held_out(rows: list[Row]) -> list[Outcome]:
    """Each row under constants, the spread among them, that were fitted without its source."""
    fits = {source: fit(without(rows, source)) for source in {row.source for row in rows}}
    return [
        Outcome(row, row.estimate(fits[row.source]), math.expm1(row.rate_log_error(fits[row.source]))) for row in rows
    ]


def median_error(outcomes: list[Outcome]) -> float:
    return float(np.median([abs(outcome.error) for outcome in outcomes]))


def coverage(outcomes: list[Outcome]) -> float:
    return float(np.mean([outcome.is_covered for outcome in outcomes]))


def print_table(outcomes: list[Outcome]) -> None:
    groups = defaultdict(list, {"All": outcomes, "1 request": [], "2 to 31 requests": [], "32 or more": []})
    for outcome in outcomes:
        load = outcome.row.concurrency
        groups["1 request" if load == 1 else "2 to 31 requests" if load < 32 else "32 or more"].append(outcome)
        groups["/".join(outcome.row.source.split("/")[2:5])].append(outcome)
    print("| Held out | Rows | Median error | Bias | Worst | Inside the range | High / low | Plain rate's error |")
    print("|---" * 8 + "|")
    for name, group in groups.items():
        if group:
            errors = [outcome.error for outcome in group]
            width = np.median([outcome.estimate.high / outcome.estimate.low for outcome in group])
            rate_error = np.median([abs(outcome.rate_error) for outcome in group])
            print(
                f"| {name} | {len(group)} | {median_error(group):.0%} | {np.median(errors):+.0%} "
                f"| {max(errors, key=abs):+.0%} | {coverage(group):.0%} | {width:.2f} | {rate_error:.0%} |"
            )


def print_decisions(outcomes: list[Outcome]) -> None:
    calls = Counter((outcome.row.speedup < 1, outcome.estimate.value < 1) for outcome in outcomes)
    called, missed, false_alarms = calls[True, True], calls[True, False], calls[False, True]
    print(f"Slow-downs called: {called} of {called + missed}, with {false_alarms} false alarms.")
    rivals = defaultdict(list)
    for outcome in outcomes:
        rivals[outcome.row.choice].append(outcome)
    losses = [
        1 - max(group, key=lambda each: each.estimate.value).row.speedup / max(each.row.speedup for each in group)
        for group in rivals.values()
        if len(group) > 1
    ]
    near, worst = sum(loss <= 0.03 for loss in losses), max(losses, default=0)
    print(f"The chosen k or tree is within 3% of the best in {near} of {len(losses)}; at worst it loses {worst:.0%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, default=DATA)
    path = parser.parse_args().csv
    if not path.is_file():
        parser.error(f"{path} does not exist. Give a table of published measurements.")
    rows = read_rows(path)
    if len({row.source for row in rows}) < 3:
        parser.error("Holding a source out of both the fit and its range takes three sources or more.")
    outcomes = held_out(rows)
    print_table(outcomes)
    print_decisions(outcomes)
    show("Median error, each source held out, %", 100 * median_error(outcomes), at_most=15)
    show("Measurements inside the range, %", 100 * coverage(outcomes), at_least=80)
    print("Fitted to every source:", ", ".join(f"{name}={value:.3g}" for name, value in asdict(fit(rows)).items()))


if __name__ == "__main__":
    main()
