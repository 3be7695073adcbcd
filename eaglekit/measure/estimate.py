"""The speed-up on a GPU server at each load, with the best k for each. It needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from eaglekit.drafters.spec.cost import PLAIN_BYTES, DraftCost, target_cost
from eaglekit.engines.deployment import Deployment, Schedule
from eaglekit.measure import roofline
from eaglekit.measure.gpus import choose_hardware
from eaglekit.measure.roofline import Round, Server, Speedup

_LOADS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_WORTH_A_CHANGE = 1.02  # the gain for which the schedule turns to another k
_CACHE_BYTES = {"nvfp4": 0.5625, "fp8_ds_mla": 1.14}  # for each value, with its scales; any other type takes 1


@dataclass(frozen=True, slots=True)
class AtLoad:
    """The speed-up of the fastest k. Four measurements of five lie from `low` to `high`."""

    concurrency: int
    best_k: int | None  # None if no k pays
    speedup: float
    low: float
    high: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Estimate:
    """What is assumed, and then what follows at `concurrency` and at other loads. With `no_claim`, nothing does."""

    gpu: str
    tensor_parallel: int
    prompt_tokens: float
    answer_tokens: float
    concurrency: int
    no_claim: str | None = None  # why, for a target that is far from the sizes that were fitted
    best_k: int | None = None
    speedup: float | None = None
    low: float | None = None
    high: float | None = None
    by_load: tuple[AtLoad, ...] = ()
    most_requests: int | None = None  # that the KV cache holds; further ones wait
    stops_paying_at: int | None = None  # the fewest requests from which on no k pays; None if the highest load does
    schedule: Schedule = ()  # empty where one k serves every load

    @property
    def paying(self) -> list[AtLoad]:
        return [load for load in self.by_load if load.best_k]


@dataclass(frozen=True, slots=True)
class Estimator:
    server: Server
    draft: DraftCost
    rounds: Mapping[int, Round]  # by k

    def by_k(self, concurrency: int) -> dict[int, Speedup]:
        return {k: roofline.speedup(self.server, self.draft, each, concurrency) for k, each in self.rounds.items()}

    def at(self, concurrency: int) -> AtLoad:
        k, best = max(self.by_k(concurrency).items(), key=lambda each: each[1].value)
        return AtLoad(concurrency, k if best.value > 1 else None, best.value, best.low, best.high)

    def _stops_paying_at(self, by_load: Sequence[AtLoad]) -> int | None:
        if by_load[-1].best_k:
            return None
        last_paying = max((load.concurrency for load in by_load if load.best_k), default=0)
        further = range(last_paying + 1, by_load[-1].concurrency + 1)
        return next(concurrency for concurrency in further if not self.at(concurrency).best_k)

    def _schedule(self, loads: Sequence[int]) -> Schedule:
        """A load's k also serves those just below it."""
        ranges: list[tuple[int, int, int]] = []
        for load in loads:
            speedups = {0: 1.0} | {k: each.value for k, each in self.by_k(load).items()}
            best = max(speedups, key=lambda k: speedups[k])
            if not ranges:
                ranges.append((1, load, best))
                continue
            first, last, k = ranges[-1]
            if speedups[k] >= 1 and speedups[k] * _WORTH_A_CHANGE >= speedups[best]:
                ranges[-1] = (first, load, k)
            else:
                ranges.append((last + 1, load, best))
        return tuple(ranges) if len(ranges) > 1 else ()

    def estimate(self, concurrency: int) -> Estimate:
        server = self.server
        assumed = Estimate(
            gpu=server.hardware.gpu,
            tensor_parallel=server.hardware.tensor_parallel,
            prompt_tokens=server.prompt_tokens,
            answer_tokens=server.answer_tokens,
            concurrency=concurrency,
            no_claim=roofline.outside_fit(server.target),
        )
        if assumed.no_claim:
            return assumed
        most = roofline.most_requests(server)
        loads = sorted({concurrency, *(min(load, most) for load in _LOADS)})
        by_load, asked = tuple(map(self.at, loads)), self.at(concurrency)
        stops_paying_at = self._stops_paying_at(by_load)
        edge = {stops_paying_at - 1} - {0} if stops_paying_at else set()
        return replace(
            assumed,
            best_k=asked.best_k,
            speedup=asked.speedup,
            low=asked.low,
            high=asked.high,
            by_load=by_load,
            most_requests=most,
            stops_paying_at=stops_paying_at,
            schedule=self._schedule(sorted({*loads, *edge})),
        )


def server_of(deployment: Deployment, *, prompt_tokens: float, answer_tokens: float) -> Server:
    target, serving = target_cost(deployment.target), deployment.serving
    cache_dtype = deployment.settings.kv_cache_dtype
    hardware = choose_hardware(target, serving.gpu, serving.tensor_parallel)
    kv_bytes = _CACHE_BYTES.get(cache_dtype, 1) if cache_dtype else PLAIN_BYTES
    return Server(target, hardware, prompt_tokens, answer_tokens, kv_bytes)
