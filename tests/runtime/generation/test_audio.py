"""`transcribe`, with transformers' feature extractor and `generate` as the oracles."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from checks import slow

import tvmcast
from tvmcast.cli.commands import main
from tvmcast.compiler.frontends.transformers import audio as describing
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.generation import audio

RATE, WINDOW = 16000, 32000
SPECIALS = ["<|end|>", "<|start|>", "<|en|>", "<|fr|>", "<|transcribe|>", "<|translate|>"]
WORDS = [f"w{n}" for n in range(40)]


def tones(seconds, seed=0):
    """Bursts of 0.3 s that stand for words, with pauses of 0.25 s."""
    time, draw = np.arange(int(seconds * RATE)) / RATE, np.random.default_rng(seed)
    pitch = draw.uniform(200, 6000, int(seconds * 2) + 1)[(time // 0.55).astype(int)]
    words = np.sin(2 * np.pi * pitch * time) * (time % 0.55 < 0.3) / 2
    return (words + draw.normal(0, 1e-3, len(time))).astype(np.float32)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """A tiny Whisper with windows of 2 s, its oracle for one, the loaded artifact, and its path."""
    folder = tmp_path_factory.mktemp("speech")
    ids = {word: at for at, word in enumerate([*SPECIALS, *WORDS, "<|plain|>"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "w0"))
    words.add_special_tokens([*SPECIALS, "<|plain|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    extractor = transformers.WhisperFeatureExtractor(feature_size=12, chunk_length=2)
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        **tokens,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        vocab_size=len(ids),
        d_model=16,
        num_mel_bins=12,
        max_source_positions=100,
        max_target_positions=32,
        init_std=0.6,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        lang_to_id={"<|en|>": 2, "<|fr|>": 3},
        task_to_id={"transcribe": 4, "translate": 5},
        no_timestamps_token_id=len(ids) - 1,
        is_multilingual=True,
        max_new_tokens=6,
    )
    for part in (model, tokenizer, extractor):
        part.save_pretrained(folder)
    model.name_or_path, path = str(folder), folder / "speech.tvmcast"
    tvmcast.compile(model, processor=tokenizer).save(path)

    def oracle(samples, **options):
        features = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        found = model.generate(features, return_dict_in_generate=True, **options).sequences[0]
        return tokenizer.decode(found, skip_special_tokens=True), found.tolist()

    return oracle, tvmcast.load(path), path


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("seconds", [0.001, 7.3, 30])
def test_the_features_are_the_extractors(bins, seconds):
    extractor, samples = transformers.WhisperFeatureExtractor(bins), tones(seconds)
    saved = json.loads(json.dumps(describing._described(extractor)))
    expected = extractor(samples, sampling_rate=RATE).input_features[0]
    np.testing.assert_allclose(audio.log_mel(samples, saved), expected, rtol=0, atol=5e-4)


def test_an_extractor_that_computes_something_else_is_not_taken():
    class Louder(transformers.WhisperFeatureExtractor):
        def __call__(self, samples, **options):
            return super().__call__(2 * samples, **options)

    assert describing._described(Louder(chunk_length=1)) is None


@pytest.mark.parametrize("options", [{}, {"language": "french"}, {"task": "translate"}], ids=str)
def test_one_window_gives_transformers_text(speech, options):
    oracle, fast, _ = speech
    clips = [tones(seconds, seed) for seed, seconds in enumerate([0.2, 1.1, 1.6, 2])]
    expected = [oracle(samples, **options)[0] for samples in clips]
    assert [fast.transcribe(samples, **options) for samples in clips] == expected
    assert len(set(expected)) > 1
    whole = (clips[1] * 2**15).astype(np.int16)
    assert fast.transcribe(whole, **options) == oracle(whole / 2**15, **options)[0]
    assert fast.transcribe(torch.from_numpy(clips[2]), **options) == expected[2]


@pytest.mark.parametrize("seconds", [2.0001, 3.9, 61])
def test_long_audio_is_cut_in_its_pauses(seconds):
    cuts = audio.cuts(samples := tones(seconds), WINDOW, RATE)
    assert (cuts[0], cuts[-1]) == (0, len(samples))
    assert np.diff(cuts).min() >= WINDOW // 8 and np.diff(cuts).max() <= WINDOW
    assert all(0.35 < cut / RATE % 0.55 < 0.5 for cut in cuts[1:-1])


def test_long_audio_gives_each_windows_text_in_the_language_of_the_first(speech):
    oracle, fast, _ = speech
    cuts = audio.cuts(samples := tones(17), WINDOW, RATE)
    first, *others = (samples[start:stop] for start, stop in itertools.pairwise(cuts))
    text, tokens = oracle(first, task="translate")
    options = {"language": SPECIALS[tokens[1]], "task": "translate"}
    expected = [text, *(oracle(window, **options)[0] for window in others)]
    assert len(others) > 8
    assert fast.transcribe(samples, task="translate").split() == " ".join(expected).split()


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (np.zeros((100, 2)), {}, r"got shape \(100, 2\)"),
        (np.zeros(100, np.int32), {}, "floats or int16, got int32"),
        (np.array([0, np.nan]), {}, "NaN"),
        ("speech.wav", {}, "decode the audio first"),
        (np.zeros(100), {"sampling_rate": 44100}, "takes 16000 Hz, not 44100"),
        (np.zeros(100), {"language": "elvish"}, "no 'elvish'"),
        (np.zeros(100), {"num_return_sequences": 2}, "one text"),
    ],
)
def test_bad_audio_is_refused_by_its_cause(speech, samples, options, message):
    with pytest.raises(ArgumentError, match=message):
        speech[1].transcribe(samples, **options)


def test_an_artifact_transcribes_without_pytorch_and_can_be_timed(speech, tmp_path, capsys):
    oracle, _, path = speech
    np.save(clip := tmp_path / "clip.npy", tones(1.5))
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers']));"
        "import numpy, tvmcast;"
        "print(tvmcast.load(sys.argv[1]).transcribe(numpy.load(sys.argv[2])))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, path, clip], text=True)
    assert printed == oracle(tones(1.5))[0] + "\n"
    for inputs, key in (([], "tokens_per_second"), ([str(clip)], "audio_seconds_per_second")):
        capsys.readouterr()
        assert main(["bench", str(path), *inputs, "--runs", "1", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)[key] > 0


@slow
def test_whisper_gives_transformers_text(download):
    name = "openai/whisper-tiny"
    model = download(transformers.WhisperForConditionalGeneration.from_pretrained, name)
    processor, samples = transformers.AutoProcessor.from_pretrained(name), tones(6)
    features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    tokens = model.generate(features, language="en", max_new_tokens=12)
    expected = processor.decode(tokens[0], skip_special_tokens=True)
    assert tvmcast.compile(model).transcribe(samples, "en", max_new_tokens=12) == expected
