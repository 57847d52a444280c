"""The families that turn an image into features for a decoder. Each file offers a `FAMILY`."""

from hloserve.models.towers import gemma3, gemma4, idefics3, qwen3_vl

FAMILIES = [file.FAMILY for file in (gemma3, gemma4, idefics3, qwen3_vl)]
