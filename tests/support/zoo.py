"""Targets and trained drafters, each built once for a test session, and ways to measure them."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from filelock import FileLock

import eaglekit
from eaglekit.drafters.checks.drafter import open_drafter
from eaglekit.drafters.load import ModelLoader
from eaglekit.drafters.proposer import Nodes
from eaglekit.engines.catalogue import select_releases
from eaglekit.engines.compare import read_as
from eaglekit.engines.deployment import resolve_deployment
from eaglekit.measure.replay.batch import ReplayBatch
from eaglekit.measure.replay.cache import ReplayCache, observe_batch
from eaglekit.nn.device import Placement
from eaglekit.options import Options
from eaglekit.trace.format import read_trace
from tests.support import block_oracle, blocks, drafters, oracle, targets

TEXTS = [
    "what is it?",
    "tell me a story, please.",
    "2 and 2",
    "why",
    "how far is the moon from here, in miles?",
    "go on",
]
NEW_TOKENS = 24
ENGINES = ("vllm@0.11", "vllm@0.32", "vllm@0.36", "sglang", "trtllm", "llamacpp")
FINE, LOSS, CRASH, STOP = "fine", "will run with silent loss", "will crash on a request", "will not start"
CPU = Placement(torch.device("cpu"), torch.float32)


@dataclass
class Pair:
    model: object
    target: Path
    config: dict
    weights: dict
    draft: Path


def write_prompts(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


class Zoo:
    def __init__(self, root, trained=None):
        """Processes that share the folder `trained` train each drafter once between them."""
        self.root = root
        self.trained = trained or root / "trained"
        self.trained.mkdir(exist_ok=True)
        self.prompts = write_prompts(
            root / "few.jsonl", ({"prompt": t, "category": "ab"[i % 2]} for i, t in enumerate(TEXTS))
        )
        self.many = write_prompts(root / "many.jsonl", ({"prompt": f"{i * 7919} {TEXTS[i % 6]}"} for i in range(80)))
        self.target, self.pair, self.trace = map(functools.cache, (self._target, self._pair, self._trace))

    def _target(self, family="llama"):
        folder = self.root / family
        return targets.make_target(family, folder), folder

    def _pair(self, family="llama", variant="eagle3"):
        model, folder = self.target(family)
        kind = blocks if variant in blocks.VARIANTS else drafters
        stored = self.trained / f"{family}-{variant}.pt"
        with FileLock(stored.with_suffix(".lock")):
            if not stored.exists():
                torch.save(kind.train(model, *kind.random_drafter(variant)), stored)
        config, weights = torch.load(stored, weights_only=True)
        return Pair(model, folder, config, weights, drafters.save(self.root / f"{family}-{variant}", config, weights))

    def _trace(self, many=False):
        """Of every layer."""
        path = self.root / f"trace-{many}.safetensors"
        prompts = eaglekit.Prompts(file=self.many if many else self.prompts)
        decoding = eaglekit.Decoding(max_new_tokens=NEW_TOKENS)
        eaglekit.record(
            self.target("llama")[1], path, taps="all", prompts=prompts, decoding=decoding, runtime=runtime()
        )
        return path

    def validate(self, pair, *, prompts=None, live=False, options=None, **decoding):
        return eaglekit.validate(
            pair.target,
            pair.draft,
            live=live,
            prompts=prompts or eaglekit.Prompts(file=self.prompts),
            decoding=eaglekit.Decoding(**{"max_new_tokens": NEW_TOKENS} | decoding),
            **{"runtime": runtime()} | (options or {}),
        )

    def first_recording(self):
        return read_trace(self.trace()).recordings[0]

    def logits(self, draft, engine=None, overrides=None, serving=None, k=2):
        """k steps of draft logits by target id, as trained or as an engine reads the files."""
        trace = read_trace(self.trace())
        trained, _ = open_drafter(draft, overrides or eaglekit.Overrides(), trace.target)
        drafter = trained.drafter
        if engine:
            deployment = resolve_deployment(Options(serving=serving or eaglekit.Serving()), trace.target)
            drafter = read_as(select_releases([engine]).releases[-1], trained.checkpoint, drafter, deployment).drafter
        model = ModelLoader(trace.target, CPU).load(drafter)
        batch = ReplayBatch(trace.recordings[:1], trace.layer_ids, CPU)
        by_level = []

        def follow_the_truth(level, outputs):
            by_level.append(model.logits(outputs))
            return Nodes(batch.true_tokens(batch.round_slots, level)[:, None])

        state, keys = observe_batch(model, batch)
        model.propose(state, k, follow_the_truth, ReplayCache(keys, batch.round_slots))
        logits = torch.stack(by_level)
        return torch.zeros(*logits.shape[:2], trace.target.vocab_size).index_copy(2, model.token_ids, logits)

    def oracle_logits(self, config, weights):
        recording = self.first_recording()
        tokens, answer = recording.tokens.array().tolist(), recording.answer
        table, head, embeds, states = oracle.slot_inputs(self.target("llama")[0], config, weights, tokens)
        first, fed = oracle.draft(config, weights, head, embeds, states)
        slots = range(answer.prompt_tokens - 1, answer.prompt_tokens + answer.output_tokens - 2)
        second = [
            oracle.draft(
                config, weights, head, embeds[:, : t + 2], torch.cat([states[:, : t + 1], fed[:, t : t + 1]], 1)
            )[0][0, -1]
            for t in slots
        ]
        logits = torch.stack([first[0, slots.start : slots.stop], torch.stack(second)])
        return torch.zeros(*logits.shape[:2], len(table)).index_copy(
            2, oracle.token_ids(weights, logits.shape[-1]), logits
        )


def write_log(path, trace):
    """A trace's prompts and answers, as token ids."""
    recordings = read_trace(trace).recordings
    return write_prompts(path, ({"prompt_token_ids": r.prompt_ids(), "token_ids": r.output_ids()} for r in recordings))


def recorded(target, path, prompts, **options):
    """Of every layer."""
    options = {"decoding": eaglekit.Decoding(max_new_tokens=NEW_TOKENS), "runtime": runtime()} | options
    report = eaglekit.record(target, path, taps="all", prompts=prompts, overwrite=True, **options)
    assert eaglekit.Code.SELF_CHECK not in codes(report, "warning")  # or a fall-back would hide the fault
    return read_trace(path)


def assert_is_what_transformers_computes(trace, model, tolerance=2e-4):
    """Its hidden states, and for answers that were generated here its tokens."""
    for recording in trace.recordings:
        answer, tokens = recording.answer, torch.tensor([recording.prompt_ids() + recording.output_ids()])
        logits, (*by_layer, final) = oracle.target_pass(model, tokens)
        expected = torch.cat([final, *by_layer])[:, : recording.slot_count]
        torch.testing.assert_close(
            torch.from_numpy(recording.hidden_states.array()), expected, atol=tolerance, rtol=tolerance
        )
        if not answer.known_tokens:
            assert logits[0, answer.prompt_tokens - 1 : -1].argmax(-1).tolist() == recording.output_ids()


def runtime(**options):
    return eaglekit.Runtime(**{"device": "cpu", "cache": False} | options)


STREAMED = runtime(max_memory={"cpu": "1KB"})  # no layer fits, so each is loaded as it runs


def counters(report):
    return [(request.drafts, request.accepted_per_position) for request in report.acceptance.requests]


def codes(report, severity="error"):
    return {finding.code for finding in report.findings if finding.severity == severity}


def finding(report, code):
    return next(each for each in report.findings if each.code is code)


def assert_close(first, second):
    torch.testing.assert_close(first, second, atol=2e-4, rtol=1e-4)


def assert_mixed(acceptance):
    """Some rounds accepted no draft, some a few and some all: 0 = 0 would prove nothing."""
    positions = acceptance.accepted_per_position
    assert acceptance.drafts > positions[0] > positions[-1] > 0, positions


def assert_live_equals_replay(zoo, pair, **options):
    """Without options of its own, the replay shares its trace with other tests."""
    live = zoo.validate(pair, live=True, **options)
    replayed = zoo.validate(pair, **{"options": {"runtime": runtime(cache=True)}} | options)
    assert counters(live) == counters(replayed)
    assert live.live.identical_share == 1
    return replayed


def prompt_tokens(text):
    return [0, *(targets.TOKENS.index(character) for character in f"u:{text}\na:")]


def oracle_counters(pair, k=3, texts=TEXTS):
    found, tokenizer = [], transformers.AutoTokenizer.from_pretrained(pair.target)
    for text in texts:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}])["input_ids"]
        tokens = _continuation(pair.model, tuple(prompt), NEW_TOKENS + max(k, 5))
        answer = tokens[len(prompt) :][:NEW_TOKENS]
        length = answer.index(1) + 1 if 1 in answer else NEW_TOKENS
        rounds = block_oracle.rounds if "dflash_config" in pair.config else oracle.rounds
        accepted = rounds(pair.model, pair.config, pair.weights, tokens, len(prompt), length, k)
        found.append((len(accepted), tuple(sum(count > position for count in accepted) for position in range(k))))
    return found


_continuation = functools.cache(oracle.continuation)
