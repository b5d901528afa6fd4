"""A compiled generator applies a setting as transformers does, or refuses it."""

import pickle
import re

import differential_generation as differential
import pytest
import torch
import transformers
from checks import slow
from differential_generation import PAD, SWITCH, Case, outcome, with_saved

import tvmcast
from tvmcast.compiler.frontends.transformers import describing, positions
from tvmcast.runtime.artifact import migrations
from tvmcast.runtime.errors import ArgumentError, CaptureError
from tvmcast.runtime.generation import settings

QUICK = ("yarn", "longrope that rereads", "learned positions", "speech")
PROMPT, SOUND = [[5, 9, 4, 9, 7]], [[[0.5, -1.0, 2.0, 0.0] * 2] * 4]


def same(model, prompt=PROMPT, mask=None, saved=None, **given):
    return outcome(Case(model, False, prompt, mask, saved or {}, given)) == "same"


def assert_seeds_agree(models, count):
    seeds = [seed for seed in range(count) if differential.draw(seed).model in models]
    outcomes = [each for seed in seeds for each in differential.run(seed)]
    assert outcomes.count("same") > 0.6 * len(outcomes)


@pytest.mark.parametrize("model", QUICK)
def test_random_settings_give_transformers_tokens(model):
    assert_seeds_agree([model], 280)


@slow
def test_random_settings_give_transformers_tokens_in_the_other_models():
    assert_seeds_agree(differential.CONFIGS.keys() - QUICK, 400)


def test_every_field_of_a_generation_config_has_one_fate():
    fields = {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}
    ours = """seed presence_penalty frequency_penalty json_schema logprobs cache_prompt drafts
    tokenizer"""
    fates = [*settings.APPLIED, *settings.REFUSED, *settings.WITHOUT_EFFECT]
    assert sorted(fates) == sorted([*fields, *ours.split()])


def test_a_field_of_a_later_transformers_is_refused_until_turned_off(monkeypatch):
    class Later(transformers.GenerationConfig):
        def __init__(self):
            super().__init__()
            self.top_z = None

    monkeypatch.setattr(describing, "GenerationConfig", Later)
    _, generator = with_saved("yarn", {"top_z": 0.5, "a_note_that_nothing_reads": 1})
    with pytest.raises(ArgumentError, match=r"top_z=0\.5\. .* pass top_z=None"):
        generator.generate(PROMPT)
    assert generator.generate(PROMPT, top_z=None, max_new_tokens=1).shape == (1, 6)


ON = {
    "num_beam_groups": 2,
    "low_memory": True,
    "output_attentions": True,
    "output_hidden_states": True,
    "penalty_alpha": 0.6,
    "token_healing": True,
    "is_assistant": True,
    "use_mtp": True,
    "constraints": [object()],
    "force_words_ids": [[3]],
    "dola_layers": "high",
    "watermarking_config": transformers.WatermarkingConfig(),
    "assistant_early_exit": 1,
    "assistant_ensemble_weight": 0.5,
    "cache_implementation": "quantized",
}


@pytest.mark.parametrize("name", settings.REFUSED)
def test_a_refusal_names_the_argument_that_turns_the_setting_off(name):
    model, generator = with_saved("yarn", {})
    # Some matter only with these.
    given = {"max_new_tokens": 3, "num_beams": 2, "return_dict_in_generate": True}
    expected = model.generate(torch.tensor(PROMPT), **given).sequences.tolist()
    with pytest.raises(ArgumentError, match=f"cannot apply {name}="):
        generator.generate(PROMPT, **given, **{name: ON[name]})
    _, loaded = with_saved("yarn", {name: ON[name]}, is_loaded=True)
    with pytest.raises(ArgumentError, match=f"cannot apply {name}=") as refusal:
        loaded.generate(PROMPT, **given)
    advice = eval(f"dict({re.search('pass (.*?), or set', str(refusal.value))[1]})")
    assert loaded.generate(PROMPT, **given, **advice).sequences.tolist() == expected


@pytest.mark.parametrize("name", [x for x in settings.APPLIED if x != "stop_strings"])
def test_a_setting_of_the_wrong_type_is_refused(name):
    with pytest.raises(ArgumentError, match=f"^{name}: expected .* got 'false'$"):
        settings.resolve({}, {name: "false"})
    with pytest.raises(ArgumentError, match=f"pass {name}=None"):
        settings.resolve({name: "false"}, {})


def test_a_token_that_the_model_lacks_cannot_be_forced_or_biased():
    _, generator = with_saved("yarn", {})
    for name, value in (("forced_eos_token_id", 24), ("bad_words_ids", [[3, -1]])):
        with pytest.raises(ArgumentError, match=f"{name}: token .* is not among"):
            generator.generate(PROMPT, **{name: value})


def test_saved_settings_in_odd_forms_survive_saving():
    saved = {"pad_token_id": -1, "eos_token_id": -1, "sequence_bias": {(7, 8): float("-inf")}}
    assert outcome(Case("yarn", True, PROMPT, None, saved, {"min_new_tokens": 3})) == "same"


def test_new_tokens_take_precedence_over_lengths():
    ends = {"eos_token_id": list(range(2, 20))}
    assert same("yarn", saved={"max_new_tokens": 3, "eos_token_id": []}, max_length=12)
    assert same("yarn", saved={"min_length": 12, **ends}, min_new_tokens=0)


def test_scaled_rope_goes_past_the_unscaled_limit_but_not_by_default():
    assert same("yarn", [PROMPT[0] * 5], max_new_tokens=30, suppress_tokens=[2])
    assert same("yarn", suppress_tokens=[2])


def test_padding_is_found_without_a_mask_unless_it_is_the_end_token():
    padded = [[PAD] * 6 + PROMPT[0]]
    assert same("yarn", padded, max_new_tokens=8)
    assert same("yarn", padded, max_new_tokens=8, eos_token_id=PAD)


@pytest.mark.parametrize(
    ("model", "mask", "side"),
    [
        ("yarn", [1, 1, 1, 1, 0], "right"),
        ("learned positions", [0, 1, 1, 1, 1], "left"),
        ("learned positions", [1, 1, 0, 1, 1], "inside"),
    ],
)
def test_padding_that_changes_transformers_tokens_is_refused(model, mask, side):
    with pytest.raises(ArgumentError, match=f"padding on the {side}"):
        with_saved(model, {})[1].generate(PROMPT, attention_mask=[mask])


def test_left_padding_is_harmless_only_where_positions_ignore_it():
    config = transformers.BloomConfig(vocab_size=24, hidden_size=16, n_layer=1, n_head=2)
    bloom = transformers.BloomForCausalLM(config).eval()
    bart = transformers.BartForCausalLM(differential.CONFIGS["learned positions"]()).eval()
    t5 = differential.new_model("relative positions")
    found = [positions.harmless_padding(model, []) for model in (bloom, bart, t5)]
    assert found == [["left"], [], ["right", "left"]]


def test_longrope_switches_its_table_where_transformers_does():
    name, going = "longrope that rereads", {"max_new_tokens": 12, "suppress_tokens": [2]}
    for length in (5, SWITCH, SWITCH + 1):
        assert same(name, [(PROMPT[0] * 3)[:length]], do_sample=True, **going)
    with pytest.raises(ArgumentError, match="rotary table switches for the whole batch"):
        with_saved(name, {})[1].generate([[PAD, *PROMPT[0]]], **going)


def test_a_prompt_that_is_read_in_runs_has_one_rotary_table(monkeypatch):
    monkeypatch.setattr("tvmcast.runtime.generation.generator.RUN", 4)
    model, generator = with_saved("longrope that rereads", {})
    ids = torch.tensor([PROMPT[0] * 4])
    torch.testing.assert_close(generator(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)


def test_dynamic_rope_is_refused_by_name():
    rope = {"rope_type": "dynamic", "factor": 2.0}
    config = transformers.LlamaConfig(**differential.CAUSAL, rope_parameters=rope)
    with pytest.raises(CaptureError, match="dynamic rope"):
        tvmcast.compile(transformers.LlamaForCausalLM(config).eval())


def test_a_model_whose_generate_counts_positions_its_own_way_only_scores():
    config = transformers.RobertaConfig(**differential.CAUSAL, is_decoder=True)
    model, ids = transformers.RobertaForCausalLM(config).eval(), torch.tensor(PROMPT)
    compiled = pickle.loads(pickle.dumps(tvmcast.compile(model)))
    torch.testing.assert_close(compiled(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(ArgumentError, match="only the call was compiled"):
        compiled.generate(ids)


@pytest.mark.parametrize("language", ["de", "German", "<|de|>", ["de"]], ids=str)
def test_a_language_is_a_code_a_name_or_a_token(language):
    for saved, given in (
        ({"language": language}, {}),
        ({"language": "fr"}, {"language": language}),
    ):
        _, generator = with_saved("speech", saved, is_loaded=True)
        opening = generator.generate(SOUND, task="translate", **given)[0, :4]
        assert opening.tolist() == [17, 20, 21, 23]


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        ({}, {"language": "italian"}, "no 'italian'; it has en, de, fr, english"),
        ({}, {"language": ["fr", "de"]}, "one for each of 1 rows"),
        ({"task": "sing"}, {}, "no 'sing'"),
        ({"is_multilingual": False}, {"language": "fr"}, "only English"),
        ({"return_timestamps": True}, {}, "pass return_timestamps=None"),
        ({}, {"no_speech_threshold": 0.6}, "pass no_speech_threshold=None"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_a_speech_model_cannot_do_is_refused(saved, given, message):
    with pytest.raises(ArgumentError, match=message):
        with_saved("speech", saved)[1].generate(SOUND, **given)


@pytest.mark.parametrize(
    ("name", "prompt", "opening"),
    [("learned positions", PROMPT, [[2], [7]]), ("speech", SOUND, [[17], [18, 19], [22], [23]])],
)
def test_an_older_artifacts_opening_tokens_are_kept(name, prompt, opening, monkeypatch):
    _, generator = with_saved(name, {})
    old = {**generator._generation, "opening": opening, "settings": {"max_new_tokens": 3}}
    new = migrations.migrated({"format_version": 2, "generation": old}, {})
    monkeypatch.setattr(generator, "_generation", new["generation"])
    tokens = generator.generate(prompt)[0].tolist()
    assert len(tokens) > len(opening) and all(map(list.__contains__, opening, tokens))


def test_an_older_artifacts_beams_lack_their_penalty_and_are_refused(monkeypatch):
    _, generator = with_saved("yarn", {"num_beams": 2})
    old = {key: x for key, x in generator._generation.items() if key != "is_resumable"}
    new = migrations.migrated({"format_version": 2, "generation": old}, {})
    monkeypatch.setattr(generator, "_generation", new["generation"])
    with pytest.raises(ArgumentError, match="also pass length_penalty"):
        generator.generate(PROMPT)
    assert generator.generate(PROMPT, num_beams=1, max_new_tokens=1).shape == (1, 6)


def test_a_generator_that_takes_audio_too_is_refused():
    audio = {"d_model": 8, "encoder_ffn_dim": 8, "encoder_layers": 1, "encoder_attention_heads": 1}
    config = transformers.Qwen2AudioConfig(
        audio_config=audio, text_config=transformers.LlamaConfig(**differential.CAUSAL)
    )
    with pytest.raises(ArgumentError, match=r"takes text \(input_ids\) and audio"):
        tvmcast.compile(transformers.Qwen2AudioForConditionalGeneration(config).eval())


def test_a_generate_of_the_models_own_is_refused():
    class Reversed(transformers.LlamaForCausalLM):
        def generate(self, ids):
            return super().generate(ids).flip(1)

    with pytest.raises(CaptureError, match="a generate of its own"):
        tvmcast.compile(Reversed(differential.CONFIGS["yarn"]()).eval())
