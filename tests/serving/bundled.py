"""The text side of a checkpoint as a server has it, with no weights and no engine."""

from hloserve import SamplingParams
from hloserve.models.checkpoints.text_side import read_text_files
from hloserve.serving.job_builder import JobBuilder
from hloserve.serving.prompt.text_model import TextModel

VOCAB_SIZE, MAX_MODEL_LEN = 320, 1024


def text_model(checkpoint):
    bundle = checkpoint / "bundle"
    bundle.mkdir(exist_ok=True)
    for name, text in read_text_files(checkpoint).items():
        (bundle / name).write_text(text)
    return TextModel.load(bundle)


def job_for(checkpoint, prompt, **params):
    builder = JobBuilder(text_model(checkpoint), VOCAB_SIZE, MAX_MODEL_LEN, None, MAX_MODEL_LEN)
    return builder.build(prompt, SamplingParams(**params))
