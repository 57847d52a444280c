"""Turns a Hugging Face checkpoint or a GGUF file into a bundle."""

import logging
from pathlib import Path
from typing import NamedTuple

from hloserve.common.errors import HloserveError
from hloserve.models.architectures import build_model, read_config, stored_rules
from hloserve.models.checkpoints.checkpoint import HEAD, Checkpoint
from hloserve.models.checkpoints.encoder_model import EncoderModel, is_encoder, read_encoder
from hloserve.models.checkpoints.hub import download_checkpoint
from hloserve.models.checkpoints.layout import CONFIG_FILE, checked_block_size, is_bundle
from hloserve.models.checkpoints.locate import local_source, require_config
from hloserve.models.checkpoints.quantized import joined, read_scheme
from hloserve.models.checkpoints.text_side import read_text_files
from hloserve.models.checkpoints.weight_files import folder_tensors
from hloserve.models.exporting.bundle import write_bundle
from hloserve.models.exporting.decoder_programs import trace_decoder
from hloserve.models.exporting.encoder_export import convert_encoder
from hloserve.models.exporting.quantizing import Quantizer
from hloserve.models.exporting.staging import staged
from hloserve.models.exporting.tower_export import export_tower
from hloserve.models.exporting.weight_tree import WeightTree
from hloserve.models.layers.architecture import Rules
from hloserve.models.layers.config import DecoderConfig

logger = logging.getLogger(__name__)


def export_checkpoint(
    model: str,
    output: Path,
    block_size: int | None = None,
    quantizer: Quantizer | None = None,
    revision: str | None = None,
) -> None:
    """Writes the bundle of a hub id, checkpoint or GGUF file to `output`, whole or not at all."""
    block_size = checked_block_size(block_size)
    with staged(Path(output)) as folder:
        source = local_source(model, revision) or download_checkpoint(model, revision)
        if is_bundle(source):
            raise HloserveError(f"{model} is already a bundle; serve it, or copy the folder")
        convert(read_checkpoint(source), folder, block_size, quantizer)


class Source(NamedTuple):
    config: DecoderConfig
    checkpoint: Checkpoint
    texts: dict[str, str]


def read_checkpoint(source: Path, rules: Rules | None = None) -> Source | EncoderModel:
    """Reads all but the weights' values. By default, the architecture's rules name them."""
    if source.is_file():
        from hloserve.models.checkpoints.gguf_model import read_model

        return Source(*read_model(source))
    require_config(source)
    if is_encoder(source):
        return read_encoder(source)
    config = read_config(source / CONFIG_FILE)
    rules = stored_rules(config) if rules is None else rules
    tensors = joined(read_scheme(source / CONFIG_FILE), folder_tensors(source), source)
    checkpoint = Checkpoint(source, tensors.items(), [rules])
    return Source(config, checkpoint, read_text_files(source))


def convert(
    source: Source | EncoderModel,
    folder: Path,
    block_size: int,
    quantizer: Quantizer | None = None,
    borrows: bool = False,
) -> None:
    """Fills an empty `folder`. Weights pass through memory one at a time, or a piece at a time."""
    if isinstance(source, EncoderModel):
        convert_encoder(source, folder, quantizer, borrows)
        return
    config, checkpoint, texts = source
    if config.tie_word_embeddings and not checkpoint.tie_head():
        logger.warning("tie_word_embeddings is set, but %s differs, and is used", HEAD)
        config = config.model_copy(update={"tie_word_embeddings": False})
    model = build_model(config, checkpoint.has_prediction_head)
    tensors = checkpoint.take(WeightTree(model).shapes)
    if quantizer:
        tensors = quantizer.apply(model, tensors)
    tower = export_tower(model, checkpoint, folder)
    program = trace_decoder(model, tensors, block_size, folder, tower.feature_size)
    tensors, texts = {**tensors, **tower.tensors}, {**texts, **tower.texts}
    write_bundle(folder, program, tensors, texts, tower.is_lacking, borrows)
