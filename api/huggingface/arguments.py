"""Where a checkpoint's pickled `training_args.bin` may look for its class."""

from tvmcast.huggingface.trainer import Seq2SeqTrainingArguments, TrainingArguments  # noqa: F401
