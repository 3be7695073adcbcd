"""SpecForge's real trainer writes checkpoints, and eaglekit's draft scores on them are its own model's."""

from dataclasses import replace

import pytest

import eaglekit
from tests.engines.real.running import interpreter
from tests.references.specforge import RUNS, TOLERANCE, Run, Scores, last_checkpoint, train

pytestmark = pytest.mark.engine


def assert_read_as_trained(folder, runs, scratch):
    """With neither a config nor a target: the checkpoints' own paths lead to both."""
    scores = Scores(folder, scratch)
    for name in runs:
        checkpoint = last_checkpoint(folder, name)
        assert scores.error(name, checkpoint) < TOLERANCE, name
        assert eaglekit.convert(checkpoint, scratch / name, None).passed, name
        assert scores.error(name, scratch / name) < TOLERANCE, name
    return scores


def test_fresh_runs_and_their_exports(tmp_path, tmp_path_factory):
    train(interpreter("EAGLEKIT_SPECFORGE_PYTHON"), tmp_path, RUNS)
    scores = assert_read_as_trained(tmp_path, RUNS, tmp_path_factory.mktemp("scratch"))
    for name, layout in [("eagle3", "sglang"), ("eagle3", "hf"), ("dspark", "hf")]:
        assert scores.error(name, tmp_path / "exports" / f"{name}-{layout}") < TOLERANCE


def test_the_markov_heads_that_no_engine_serves(tmp_path, tmp_path_factory):
    dspark, runs = RUNS["dspark"], {}
    for kind in ("gated", "rnn"):
        nested = dspark.config["dflash_config"] | {"markov_head_type": kind}
        runs[kind] = replace(dspark, config=dspark.config | {"dflash_config": nested}, training={"max_steps": 30})
    train(interpreter("EAGLEKIT_SPECFORGE_PYTHON"), tmp_path, runs)
    scores = Scores(tmp_path, tmp_path_factory.mktemp("scratch"))
    for name in runs:
        assert scores.error(name, last_checkpoint(tmp_path, name)) < TOLERANCE, name


def test_configs_of_its_own_making_and_an_optimizer_beside_the_weights(tmp_path, tmp_path_factory):
    """Its own EAGLE-3 config drafts 32,000 tokens, which is too large for `written/`. The target has Llama 3's RoPE."""
    briefly = {"max_steps": 8, "batch_size": 1, "fsdp_sharding": "NO_SHARD"}
    runs = {
        "eagle3": Run("eagle3", (2, 4, 5), training=briefly),
        "dflash": replace(RUNS["dflash-generated"], training=briefly),
    }
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    rope = {"rope_type": "llama3", "rope_theta": 500000.0, **scaling}
    train(interpreter("EAGLEKIT_SPECFORGE_PYTHON"), tmp_path, runs, vocab_size=32064, rope_parameters=rope)
    assert_read_as_trained(tmp_path, runs, tmp_path_factory.mktemp("scratch"))
