"""transformers' Trainer, PEFT and Lightning on the device, and beside it."""

import peft
import pytest
import safetensors.torch
import torch
import transformers
from checks import assert_same, graphs_needed, on_host, run_script, slow
from trainers import Tagger, fine_tune, fit, history, padded, sentences

import tvmcast
from tvmcast.huggingface import Seq2SeqTrainer, Trainer, TrainingArguments
from tvmcast.lightning import Strategy


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(
        vocab_size=20, num_hidden_layers=1, num_labels=3, **sizes, **still
    )
    return transformers.BertForTokenClassification(config)


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=20, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def masked(rows):
    batch = padded(rows)
    return batch | {"attention_mask": (batch["input_ids"] != 0).long()}


def summarised(rows):
    return masked([row | {"labels": row["labels"][: 3 + row["input_ids"][0] % 5]} for row in rows])


class GraphsByEpoch(transformers.TrainerCallback):
    def __init__(self):
        self.counts = []

    def on_evaluate(self, *args, **kwargs):
        self.counts.append(graphs_needed())


@pytest.mark.parametrize(
    ("make", "kind", "collate"),
    [(bert, "", masked), pytest.param(t5, "Seq2Seq", summarised, marks=slow)],
)
def test_the_trainer_follows_eager_with_few_graphs(device, tmp_path, make, kind, collate):
    options = {"kind": kind, "collate": collate, "rows": 19, "learning_rate": 1e-3}
    expected = fine_tune(make(), tmp_path / "cpu", transformers, **options)
    graphs = GraphsByEpoch()
    trainer = fine_tune(make(), tmp_path / "tvm", callbacks=[graphs], **options)
    assert (expected.model.device.type, trainer.model.device) == ("cpu", device)
    assert_same(history(trainer), history(expected))
    assert graphs.counts[0] == graphs.counts[1] <= 12
    assert not tvmcast.metrics().fallbacks
    saved = type(trainer.model).from_pretrained(tmp_path / "tvm" / "checkpoint-6")
    assert_same(dict(saved.state_dict()), dict(on_host(trainer.model.state_dict())))


def test_predictions_are_joined_on_the_host(device, tmp_path):
    def predicted(package, rows):
        arguments = package.TrainingArguments(
            str(tmp_path), per_device_eval_batch_size=4, include_for_metrics=["inputs"]
        )
        return package.Trainer(Tagger(0.0), arguments, padded).predict(sentences(rows)).predictions

    expected = torch.tensor(predicted(transformers, 16))
    assert_same(torch.tensor(predicted(tvmcast.huggingface, 16)), expected)
    assert tvmcast.metrics().executions == 4


def test_a_resumed_trainer_drops_the_same_values(device, tmp_path):
    unbroken = fine_tune(Tagger(0.5), tmp_path)
    for step in (1, 2):
        checkpoint = tmp_path / f"checkpoint-{step}"
        resumed = fine_tune(Tagger(0.5), tmp_path / "resumed", checkpoint=checkpoint)
        for ours, theirs in zip(resumed.model.parameters(), unbroken.model.parameters()):
            assert torch.equal(ours.cpu(), theirs.cpu())


@pytest.mark.parametrize(("flag", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_the_trainer_in_mixed_precision(device, tmp_path, flag, dtype):
    options = {"eval_strategy": "no", "save_strategy": "no"}
    expected = history(fine_tune(Tagger(0.0), tmp_path, transformers, **options))
    trainer = fine_tune(Tagger(0.0), tmp_path, **options, **{flag: True})
    assert trainer.model.seen == {(device, dtype)}
    assert (trainer.accelerator.scaler is not None) == (flag == "fp16")
    for name in ("loss", "grad_norm"):
        assert_same(history(trainer)[name].to(dtype), expected[name].to(dtype))


def test_the_trainer_with_torch_compile(device, tmp_path):
    options = {"eval_strategy": "no", "save_strategy": "no"}
    expected = fine_tune(Tagger(0.0), tmp_path, transformers, **options)
    trainer = fine_tune(Tagger(0.0), tmp_path, torch_compile=True, **options)
    assert_same(history(trainer), history(expected))
    assert any("torch.compile" in str(reason) for reason in tvmcast.metrics().compile_reasons)


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["head"]))


def test_lora_trains_and_loads_anywhere(device, tmp_path):
    expected = fine_tune(with_lora(Tagger(0.0)), tmp_path / "cpu", transformers)
    trainer = fine_tune(with_lora(Tagger(0.0)), tmp_path)
    assert_same(history(trainer), history(expected))
    loaded = peft.PeftModel.from_pretrained(Tagger(0.0), tmp_path / "checkpoint-4")
    assert_same(dict(loaded.state_dict()), dict(on_host(trainer.model.state_dict())))
    resumed = fine_tune(with_lora(Tagger(0.0)), tmp_path, checkpoint=tmp_path / "checkpoint-2")
    assert_same(history(resumed)["loss"], history(trainer)["loss"])


@slow
def test_the_trainer_predicts_by_generating(device, tmp_path):
    def generated(package):
        arguments = package.Seq2SeqTrainingArguments(
            str(tmp_path), predict_with_generate=True, generation_max_length=5
        )
        trainer = package.Seq2SeqTrainer(t5(), arguments, summarised)
        return trainer.predict(sentences(4)).predictions.tolist()

    assert generated(tvmcast.huggingface) == generated(transformers)


def test_arguments_for_other_hardware_are_refused(tmp_path):
    others = {"use_cpu": True, "ddp_backend": "nccl", "torch_compile_backend": "inductor"}
    for name, value in others.items():
        with pytest.raises(ValueError, match=f"{name}=.* does not work on the tvm device"):
            TrainingArguments(str(tmp_path), **{name: value})
    with pytest.raises(ValueError, match=r"tvmcast\.huggingface\.TrainingArguments"):
        Trainer(Tagger(0.0), transformers.TrainingArguments(str(tmp_path)))
    with pytest.raises(ValueError, match=r"tvmcast\.huggingface\.Seq2SeqTrainingArguments"):
        Seq2SeqTrainer(Tagger(0.0), TrainingArguments(str(tmp_path)))


def test_later_arguments_do_not_move_the_trainer(device, tmp_path):
    ours = TrainingArguments(str(tmp_path))
    transformers.TrainingArguments(str(tmp_path))
    assert Trainer(Tagger(0.0), ours).accelerator.device == device


def test_accelerate_stays_on_the_cpu_when_it_is_imported_later():
    script = """
        import sys, tvmcast
        tvmcast.device()
        assert not {"accelerate", "lightning", "transformers"} & sys.modules.keys()
        import accelerate
        print(accelerate.Accelerator().device)
    """
    assert run_script(script) == ("cuda" if torch.cuda.is_available() else "cpu")


def test_safetensors_loads_onto_the_device(device, tmp_path):
    safetensors.torch.save_file({"x": torch.arange(3)}, tmp_path / "file")
    (loaded,) = safetensors.torch.load_file(tmp_path / "file", device="tvm").values()
    assert loaded.device == device and loaded.tolist() == [0, 1, 2]


def test_lightning_follows_eager(device, tmp_path):
    expected, ours = fit(tmp_path / "cpu", "auto", accelerator="cpu"), fit(tmp_path, Strategy())
    assert expected.seen == {(torch.device("cpu"), torch.float32)}
    assert ours.seen == {(device, torch.float32)}
    assert_same(ours.state_dict(), expected.state_dict())
    assert_same(on_host(ours.trainer.callback_metrics), expected.trainer.callback_metrics)
    assert not tvmcast.metrics().fallbacks and not torch.distributed.is_initialized()


def test_resumed_lightning_drops_the_same_values(device, tmp_path):
    unbroken = fit(tmp_path, Strategy(), Tagger(0.5), limit_val_batches=0)
    options = {"checkpoint": tmp_path / "epoch=0.ckpt", "limit_val_batches": 0}
    resumed = fit(tmp_path / "resumed", Strategy(), Tagger(0.5), **options)
    assert all(map(torch.equal, resumed.parameters(), unbroken.parameters()))


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)]
)
def test_lightning_in_mixed_precision(device, tmp_path, precision, dtype):
    expected, strategy = fit(tmp_path / "cpu", "auto", accelerator="cpu"), Strategy(precision)
    if dtype is torch.float16:
        # At the default scale the first steps overflow, and are skipped.
        strategy.precision_plugin.scaler = torch.amp.GradScaler("tvm", init_scale=256)
    ours = fit(tmp_path, strategy, limit_val_batches=0)
    assert ours.seen == {(device, dtype)}
    assert_same(ours.to(dtype).state_dict(), expected.to(dtype).state_dict())


@slow
def test_lightning_with_lora_and_torch_compile(device, tmp_path):
    expected = fit(tmp_path / "cpu", "auto", with_lora(Tagger(0.0)), accelerator="cpu")
    model = with_lora(Tagger(0.0))
    model.compile(backend="tvmcast")
    assert_same(fit(tmp_path, Strategy(), model).state_dict(), expected.state_dict())


def test_lightning_refuses_what_it_would_ignore(tmp_path):
    with pytest.raises(ValueError, match="unknown precision 'int8'"):
        Strategy("int8")
    with pytest.raises(ValueError, match="give the precision to the strategy"):
        fit(tmp_path, Strategy(), precision="bf16-mixed")
    with pytest.raises(ValueError, match="a number of processes"):
        fit(tmp_path, Strategy(), devices=[0, 1])
