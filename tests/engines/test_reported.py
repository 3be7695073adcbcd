"""Checkpoints and targets from public reports, at their real sizes."""

import pytest

import eaglekit
from eaglekit import Code, EaglekitError, Serving
from tests.references.generated.cases import Case
from tests.support import reported, sparse
from tests.support.zoo import CRASH, FINE, LOSS, STOP, codes, finding


def checked(make, folder, engine, **options):
    make(folder)
    return eaglekit.check(folder / "draft", folder / "target", engines=[engine], **options)


def verdicts(report):
    return {engine.verdict for engine in report.engines}


@pytest.mark.parametrize(
    ("make", "engine", "verdict", "errors"),
    [
        (reported.gpt_oss_eagle3_v3, "sglang", FINE, set()),
        (reported.kimi_sglang_tap_shift, "sglang", LOSS, {Code.ENGINE_TAPS}),
        (reported.kimi_target_not_known, "vllm@0.32", FINE, set()),
        (reported.kimi_target_not_known, "sglang", FINE, set()),
        (reported.single_state_vllm_gpu, "vllm@0.32+gpu", STOP, {Code.ENGINE_TAPS}),
        (reported.single_state_vllm_gpu, "vllm@0.32+cpu", FINE, set()),
        (reported.sglang_dtype_mismatch, "sglang", FINE, set()),
        (reported.d2t_all_zeros, "vllm", LOSS, {Code.MAP_INVALID}),
        (reported.context_2048_vllm_0_24, "vllm@0.24", CRASH, {Code.CONTEXT}),
        (reported.context_2048_vllm_0_24, "vllm@0.27", FINE, set()),
        (reported.nvfp4_drafter_vllm_0_24, "vllm@0.24", LOSS, {Code.QUANTIZATION_SCOPE}),
        (reported.nvfp4_drafter_vllm_0_24, "vllm@0.26", FINE, set()),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_verdicts(tmp_path, make, engine, verdict, errors):
    report = checked(make, tmp_path, engine)
    assert (verdicts(report), codes(report)) == ({verdict}, errors)


@pytest.mark.parametrize(
    ("make", "engine", "code", "gone_from"),
    [
        (reported.context_2048_vllm_0_24, "vllm@0.24", Code.CONTEXT, "vllm@0.27"),
        (reported.nvfp4_drafter_vllm_0_24, "vllm@0.24", Code.QUANTIZATION_SCOPE, "vllm@0.26"),
        (reported.kimi_target_not_known, "vllm@0.11", Code.UNTAPPABLE, "vllm@0.18"),
        (reported.d2t_all_zeros, "vllm@0.24", Code.MAP_INVALID, None),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_a_finding_says_from_which_release_it_is_gone(tmp_path, make, engine, code, gone_from):
    (found,) = (each for each in checked(make, tmp_path, engine).findings if each.code is code and each.engine)
    assert found.gone_from == gone_from
    assert (f"gone from {gone_from} on" in found.fix) == bool(gone_from)


def test_a_last_id_equal_to_the_depth_shows_that_ids_count_inputs(tmp_path):
    assert checked(reported.gpt_oss_eagle3_v3, tmp_path, "sglang").drafter.values["taps"].value == [24, 30, 36]


def test_an_old_release_names_those_that_tap_the_target(tmp_path):
    fix = finding(checked(reported.kimi_target_not_known, tmp_path, "vllm@0.11"), Code.UNTAPPABLE).fix
    assert fix.startswith("Serve it with vllm@0.36 or sglang@1.0.")


def test_the_ignore_list_misses_only_the_first_qkv(tmp_path):
    report = checked(reported.nvfp4_drafter_vllm_0_24, tmp_path, "vllm@0.24")
    assert finding(report, Code.QUANTIZATION_SCOPE).message.endswith("plain model.layers.60.qkv_proj.")


def test_a_modelopt_head_that_is_not_excluded(tmp_path):
    reported.nvfp4_drafter_vllm_0_24(tmp_path)
    config = tmp_path / "draft" / "config.json"
    config.write_text(config.read_text().replace('"lm_head"', '"other"'))
    report = eaglekit.check(tmp_path / "draft", tmp_path / "target", engines=["vllm"])
    assert finding(report, Code.QUANTIZATION_SCOPE).message.endswith("plain lm_head.")


def test_an_untrained_embedding_without_the_targets_weights(tmp_path):
    report = checked(reported.random_embedding_config_only, tmp_path, "vllm")
    assert (report.exit_code, "looks untrained" in finding(report, Code.UNTRAINED).message) == (2, True)


def test_where_no_conversion_exists_the_training_option_is_named(tmp_path):
    fix = finding(checked(reported.speculator_for_sglang, tmp_path, "sglang"), Code.ARCHITECTURE).fix
    assert fix.startswith("No exact conversion exists")
    assert "--no-norm-before-residual" in fix


def test_nemos_map_is_rebuilt(tmp_path):
    report = checked(reported.nemo_eagle_meta, tmp_path, "vllm")
    assert report.drafter.layout == "nemo"
    assert "rebuilt from eagle_meta.pt" in finding(report, Code.MAP_MISSING).message
    assert eaglekit.convert(tmp_path / "draft", tmp_path / "out", tmp_path / "target", dry_run=True).passed


def test_nemos_norms_are_not_strays(tmp_path):
    report = checked(reported.nemo_eagle1_norms, tmp_path, "vllm")
    assert codes(report) == {Code.ARCHITECTURE}
    assert "EAGLE-1 with trained norms" in finding(report, Code.ARCHITECTURE).fix


def test_a_token_list_reaches_sglangs_command(cli, tmp_path):
    reported.fr_spec_token_list(tmp_path)
    given = ["--target", tmp_path / "target", "--set", f"token_map={tmp_path}/draft/freq_32768.pt", "--dry-run"]
    given += ["--set", "embedding=target"]  # the target's is not at hand to compare
    result = cli("convert", tmp_path / "draft", tmp_path / "out", *given, "--engine", "sglang", "--format", "json")
    assert result.code == 0
    assert f"--speculative-token-map {tmp_path}/out/token_map.pt" in result.json["engines"][0]["launch"]


def test_a_parent_folder_lists_its_drafters(tmp_path):
    with pytest.raises(EaglekitError) as raised:
        checked(reported.hub_subfolder, tmp_path, "vllm")
    assert raised.value.finding.fix.endswith(": compressed, full.")


def test_the_source_shows_what_a_converter_lost(tmp_path):
    assert checked(reported.rope_scaling_dropped, tmp_path, "vllm").passed
    report = checked(reported.rope_scaling_dropped, tmp_path, "vllm", source=tmp_path / "source")
    assert codes(report) == {Code.SOURCE_DIFFERS}
    assert "llama3" in finding(report, Code.SOURCE_DIFFERS).expected


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (reported.deepspec_gemma4, "Gemma-layer EAGLE"),
        (reported.p_eagle, "P-EAGLE"),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_refused_as_what_it_is(tmp_path, make, named):
    with pytest.raises(EaglekitError, match=named) as raised:
        checked(make, tmp_path, "vllm")
    assert raised.value.finding.code is Code.UNSUPPORTED


@pytest.mark.parametrize(
    ("make", "method"), [(reported.kimi_mla, "mla-eagle3"), (reported.mistral_native_eagle, "mistral-eagle")]
)
def test_released_drafters_of_other_shapes_are_read(tmp_path, make, method):
    report = checked(make, tmp_path, "vllm")
    assert (report.drafter.method, report.engines[0].verdict) == (method, FINE)


@pytest.mark.parametrize(
    ("trait", "verdict", "code"),
    [("added-tokens-own-embedding", CRASH, Code.ENGINE_VOCABULARY), ("unknown-model-type", STOP, Code.ENGINE_CONFIG)],
)
def test_what_real_vllm_did_with_a_generated_case(tmp_path, trait, verdict, code):
    case = Case.alone(trait, "vllm")
    report = eaglekit.check(case.save_drafter(tmp_path / "a"), case.save_target(tmp_path), engines=["vllm@0.32"])
    assert (verdicts(report), codes(report)) == ({verdict}, {code})


def on_target(architecture, model_type, embed=True, **drafter_fields):
    def make(out):
        target = sparse.LLAMA_8B | {"architectures": [architecture], "model_type": model_type}
        config = sparse.drafter(target, **drafter_fields)
        sparse.save(out, config, sparse.eagle3(config, embed=embed), target)

    return make


@pytest.mark.parametrize(
    ("architecture", "model_type", "engine", "verdict"),
    [
        ("LlamaForCausalLM", "llama", "vllm", FINE),
        ("LlamaForCausalLM", "llama", "vllm@0.29", STOP),
        ("LlamaForCausalLM", "llama", "trtllm", STOP),
        ("Qwen3MoeForCausalLM", "qwen3_moe", "vllm", STOP),
        ("DeepseekV3ForCausalLM", "deepseek_v3", "vllm", STOP),
        ("MiniMaxM2ForCausalLM", "minimax_m2", "vllm", STOP),
    ],
)
def test_pipeline_parallelism(tmp_path, architecture, model_type, engine, verdict):
    make = on_target(architecture, model_type, embed=engine != "trtllm")
    assert verdicts(checked(make, tmp_path, engine)) == {FINE}
    report = checked(make, tmp_path, engine, serving=Serving(pipeline_parallel=True))
    assert (verdicts(report), codes(report)) == ({verdict}, set() if verdict == FINE else {Code.NO_PIPELINE})


def test_vllm_cannot_tap_glm_4_5(tmp_path):
    report = checked(on_target("Glm4MoeForCausalLM", "glm4_moe"), tmp_path, "vllm")
    assert (verdicts(report), codes(report)) == ({STOP}, {Code.UNTAPPABLE})


def test_of_an_unknown_family_nothing_is_claimed(tmp_path):
    report = checked(on_target("NovelForCausalLM", "novel"), tmp_path, "vllm")
    assert (report.exit_code, verdicts(report)) == (2, {"unknown"})
    assert "NovelForCausalLM" in finding(report, Code.NOT_COVERED).message


def test_qwen3s_class_sizes_fc_from_four_top_level_taps(tmp_path):
    def make(out):
        fields = {"model_type": "qwen3", "architectures": ["Eagle3Qwen3ForCausalLM"]}
        config = sparse.drafter(sparse.QWEN3_8B, eagle_aux_hidden_state_layer_ids=[2, 12, 22, 33], **fields)
        norms = {f"layers.0.self_attn.{name}_norm.weight": (128,) for name in "qk"}
        sparse.save(out, config, sparse.eagle3(config, "layers.0.", taps=4) | norms, sparse.QWEN3_8B)

    assert checked(make, tmp_path, "vllm").passed


LLAMA = ("LlamaForCausalLM", "llama")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    ("fields", "verdict", "code"),
    [
        ({"tie_word_embeddings": True}, STOP, Code.TIED_HEAD),
        ({"rope_scaling": YARN | {"attention_factor": 0.8}}, LOSS, Code.ENGINE_ROPE),
    ],
    ids=["tied", "attention_factor"],
)
def test_tensorrt_llm_misreads(tmp_path, fields, verdict, code):
    report = checked(on_target(*LLAMA, embed=False, **fields), tmp_path, "trtllm")
    assert (verdicts(report), codes(report)) == ({verdict}, {code})


def test_tensorrt_llms_command(tmp_path):
    serving = Serving(hf_overrides={"rope_scaling": YARN})
    (engine,) = checked(reported.single_state_vllm_gpu, tmp_path, "trtllm", serving=serving).engines
    assert (engine.engine, engine.verdict) == ("trtllm@1.4.0rc1", FINE)
    assert '"eagle3_layers_to_capture": [-1]' in engine.launch
    assert '"model_kwargs": {"rope_scaling": {"rope_type": "yarn"' in engine.launch
