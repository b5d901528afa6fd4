"""`encode` and `predict`, with sentence-transformers as the oracle."""

import json
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from checks import in_sweep, slow
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import tvmcast
from tvmcast.cli.commands import main
from tvmcast.runtime.errors import ArgumentError, CaptureError
from tvmcast.runtime.generation import sentences

WORDS = ["a", "the", "cat", "dog", "sat", "ran", "on", "mat", "so", "find", "it", "query", *":,?"]
TEXTS = ["The CAT sat", "a dog ran", "", "so " * 30 + "cat", "dog", "on the mat , a cat ?", "é 猫"]
PAIRS = [(TEXTS[0], TEXTS[3]), (TEXTS[3], TEXTS[5]), ("cat", ""), ("a", "dog"), ("dog", "a")]
PROMPTS = {"query": "query : ", "document": "find it : "}


def saved_bert(folder, kind=transformers.BertModel, **options):
    """A tiny seeded BERT whose tokenizer tells upper case from lower."""
    torch.manual_seed(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    ids = {word: at for at, word in enumerate(vocabulary)}
    transformers.BertTokenizer(vocab=ids, do_lower_case=False).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.BertConfig(
        vocab_size=len(ids), num_hidden_layers=1, initializer_range=0.3, **sizes, **options
    )
    kind(config).save_pretrained(folder)
    return str(folder)


def embedder(folder, *after, pooling="mean", include_prompt=True, **options):
    first = modules.Transformer(folder, max_seq_length=12, do_lower_case=True, **options)
    chain = [first, modules.Pooling(32, pooling, include_prompt=include_prompt), *after]
    return SentenceTransformer(modules=chain, device="cpu", prompts=PROMPTS)


def assert_close(ours, theirs, tolerance=2e-5):
    assert type(ours) is type(theirs)
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return saved_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def embedding(bert, tmp_path_factory):
    """A model, what the command line made of its folder, and that file."""
    folder = tmp_path_factory.mktemp("embedding")
    pooling = ("weightedmean", "max")
    model = embedder(
        bert, modules.Dense(64, 24), pooling=pooling, include_prompt=False, query_length=9
    )
    model.default_prompt_name = "document"
    model.save(str(folder / "model"), create_model_card=False)
    # Only older releases save this setting.
    config = folder / "model" / "sentence_bert_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"do_lower_case": True}))
    path = folder / "e.tvmcast"
    assert main(["compile", str(folder / "model"), "-o", str(path)]) == 0
    return model, tvmcast.load(path), path


@pytest.fixture(scope="module")
def ranking(tmp_path_factory):
    folder = saved_bert(
        tmp_path_factory.mktemp("cross"), transformers.BertForSequenceClassification, num_labels=1
    )
    model = CrossEncoder(folder, max_length=14, device="cpu", prompts=PROMPTS)
    return model, tvmcast.compile(model)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"normalize_embeddings": True, "truncate_dim": 7},
        {"prompt_name": "query", "batch_size": 2, "show_progress_bar": False},
        {"prompt": "so so ", "prompt_name": "query"},
        {"prompt": "", "device": "cpu"},
        {"convert_to_tensor": True},
        {"convert_to_numpy": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("method", ["encode", "encode_query", "encode_document"])
def test_encode_gives_what_sentence_transformers_gives(embedding, method, options):
    theirs, ours = (getattr(model, method) for model in embedding[:2])
    for texts in (TEXTS, tuple(TEXTS[:1]), np.array(TEXTS), TEXTS[0], []):
        assert_close(ours(texts, **options), theirs(texts, **options))


def test_texts_run_with_no_padding_and_within_a_budget_of_tokens(embedding, monkeypatch):
    model, fast, _ = embedding
    shapes, run, texts = [], fast._run, TEXTS * 5
    alone = np.stack([fast.encode(text) for text in texts])
    monkeypatch.setattr(sentences, "_TOKENS_PER_BATCH", 30)
    monkeypatch.setattr(fast, "_run", lambda given: shapes.append(given[0].shape) or run(given))
    assert_close(fast.encode(texts), alone, 2e-6)
    counts = model.preprocess(texts, PROMPTS["document"])["attention_mask"].sum(1).tolist()
    assert fast._token_counts(texts) == counts
    assert sum(map(np.prod, shapes)) == sum(counts)
    assert max(map(np.prod, shapes)) <= 30 and len(shapes) < len(texts) / 2


def test_it_can_still_be_called_on_tokens(embedding):
    model, fast, _ = embedding
    tokens = model.tokenizer(TEXTS[:2] + TEXTS[4:], padding=True, return_tensors="pt")
    ours = fast(tokens["input_ids"], tokens["attention_mask"])
    with torch.no_grad():
        theirs = model.transformers_model(**tokens)
        assert_close(ours.sentence_embedding, model(dict(tokens))["sentence_embedding"])
    assert_close(ours[0], theirs.last_hidden_state)
    assert_close(ours.pooler_output, theirs.pooler_output)


def test_an_artifact_encodes_without_pytorch(embedding):
    code = (
        "import json, sys; sys.modules.update(dict.fromkeys(['torch', 'transformers']));"
        f"import tvmcast; print(tvmcast.load(sys.argv[1]).encode({TEXTS!a}).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, embedding[2]])
    assert_close(np.array(json.loads(printed)), embedding[0].encode(TEXTS))


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (None, {}, "expected a str or a list of them, got NoneType"),
        (b"cat", {}, "got bytes"),
        (["cat", 3], {}, "item 1 is int"),
        (["\ud800"], {}, "not valid Unicode"),
        ("cat", {"prompt_name": "other"}, "has no 'other'; it has .*query"),
        ("cat", {"batch_size": 0}, "batch_size"),
        ("cat", {"truncate_dim": -1}, "truncate_dim"),
        ("cat", {"precision": "binary"}, "precision='binary' is not supported"),
        ("cat", {"output_value": None}, "output_value=None is not supported"),
        ("cat", {"normalise": True}, "normalise=True is not supported"),
    ],
)
def test_a_bad_call_of_encode_names_its_cause(embedding, texts, options, message):
    with pytest.raises(ArgumentError, match=message):
        embedding[1].encode(texts, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation_fn": torch.nn.Identity(), "apply_softmax": True},
        {"prompt_name": "query", "convert_to_tensor": True},
    ],
    ids=str,
)
def test_predict_gives_what_sentence_transformers_gives(ranking, options):
    model, fast = ranking
    for pairs in (PAIRS, list(map(list, PAIRS)), np.array(PAIRS), PAIRS[0], []):
        assert_close(fast.predict(pairs, **options), model.predict(pairs, **options))


def test_a_pickled_cross_encoder_ranks(ranking):
    model, fast = ranking[0], pickle.loads(pickle.dumps(ranking[1]))
    ours, theirs = (x.rank("cat", TEXTS, top_k=3, return_documents=True) for x in (fast, model))
    assert ours == [each | {"score": pytest.approx(each["score"], abs=2e-5)} for each in theirs]
    with pytest.raises(ArgumentError, match="expected a pair of texts, got 3"):
        fast.predict(["a", "cat", "sat"])


def test_bench_times_texts_and_pairs(embedding, ranking, tmp_path, capsys):
    ranking[1].save(tmp_path / "r.tvmcast")
    for path, longest in ((embedding[2], 12), (tmp_path / "r.tvmcast", 14)):
        capsys.readouterr()
        assert main(["bench", str(path), "--runs", "1", "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["tokens_per_second"] / report["texts_per_second"] == pytest.approx(
            longest, 0.1
        )


class Shouting(modules.Transformer):
    def preprocess(self, inputs, *args, **kwargs):
        return super().preprocess([f"{text} ?" for text in inputs], *args, **kwargs)


def test_what_an_artifact_would_leave_out_is_refused_by_name(bert):
    def require_refused(message, *chain):
        with pytest.raises(CaptureError, match=message):
            tvmcast.compile(SentenceTransformer(modules=chain, device="cpu"))

    first, pooling = modules.Transformer(bert), modules.Pooling(32)
    require_refused("Shouting, Pooling .* input_ids are not", Shouting(bert), pooling)
    routes = modules.Router.for_query_document([modules.Dense(32, 8)], [modules.Dense(32, 8)])
    require_refused("Router .* task='query' depends on more", first, pooling, routes)
    words = tokenizers.Tokenizer.from_file(f"{bert}/tokenizer.json")
    require_refused("StaticEmbedding", modules.StaticEmbedding(words, embedding_dim=8))
    require_refused("gives no sentence_embedding", first)


def test_the_command_line_gives_the_transformer_alone_for_inputs_or_a_refusal(bert, tmp_path):
    from tvmcast.cli import sources

    model = embedder(bert, processing_kwargs={"text": {"max_length": 5}})
    model.save(folder := str(tmp_path / "model"), create_model_card=False)
    np.save(ids := str(tmp_path / "ids.npy"), np.ones((1, 4), np.int64))
    assert type(sources.find(folder, [ids], []).model) is transformers.BertModel
    with pytest.warns(UserWarning, match="no encode or predict: .* input_ids are not"):
        assert type(sources.find(folder, [], []).model) is transformers.BertModel


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_chains_match_and_the_model_is_left_as_it_was(bert, dtype):
    after = modules.Dropout(0.5), modules.LayerNorm(96), modules.Normalize()
    model = embedder(bert, *after, pooling=("cls", "lasttoken", "mean_sqrt_len_tokens"))
    model.tokenizer.truncation_side, model.truncate_dim = "left", 80
    fast = tvmcast.compile(model.to(dtype).train())
    assert model.training and "forward" not in vars(model.transformers_model)
    assert_close(fast.encode(TEXTS), model.encode(TEXTS), 2e-5 if dtype.itemsize > 2 else 2e-2)


@slow
def test_a_cross_encoder_of_several_labels_matches(tmp_path):
    folder = saved_bert(tmp_path / "a", transformers.BertForSequenceClassification, num_labels=3)
    (model := CrossEncoder(folder, device="cpu")).save(str(tmp_path / "b"))
    path = tmp_path / "c.tvmcast"
    assert main(["compile", str(tmp_path / "b"), "-o", str(path)]) == 0
    for options in ({}, {"apply_softmax": True}):
        assert_close(tvmcast.load(path).predict(PAIRS, **options), model.predict(PAIRS, **options))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        in_sweep(SentenceTransformer, "sentence-transformers/all-MiniLM-L6-v2"),
        in_sweep(SentenceTransformer, "sentence-transformers/all-mpnet-base-v2"),
        in_sweep(CrossEncoder, "cross-encoder/ms-marco-MiniLM-L6-v2"),
    ],
)
def test_a_pretrained_model_compiles_by_name(download, tmp_path, kind, name):
    model = download(kind, name)
    path = tmp_path / "m.tvmcast"
    assert main(["compile", name, "-o", str(path)]) == 0
    texts = [*TEXTS, "Too long, by far. " * 200]
    method, items = ("predict", PAIRS) if kind is CrossEncoder else ("encode", texts)
    ours, theirs = (getattr(each, method)(items) for each in (tvmcast.load(path), model))
    assert_close(ours, theirs, 1e-4)


def test_texts_calibrate_an_embedder(bert):
    model = embedder(bert)
    quick, calibrated = (
        tvmcast.compile(model, precision="int4", calibration=samples).encode(TEXTS)
        for samples in (None, TEXTS * 4)
    )
    errors = [np.linalg.norm(x - model.encode(TEXTS)) for x in (quick, calibrated)]
    assert errors[1] < 0.8 * errors[0]
    with warnings.catch_warnings(action="error", category=tvmcast.PolicyWarning):
        optimised = tvmcast.optimize(model, "int4", TEXTS * 4).encode(TEXTS)
    assert np.median(abs(optimised - calibrated)) < 1e-5
