"""A tiny checkpoint of each family that reads images, and pictures to show them."""

import base64
import io
import json
from unittest import mock

import ml_dtypes
import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from tests import families
from tests.checkpoints import write_json, write_tokenizer
from tests.families import FAMILIES

FIRST_ID = 263  # of the three tokens that each family adds
SIZES = {"hidden_size": 40, "intermediate_size": 52, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "patch_size": 4, "image_size": 24}
QWEN = {"depth": 3, "hidden_size": 40, "intermediate_size": 52, "num_heads": 2, "patch_size": 4}
QWEN |= {"out_hidden_size": 72, "num_position_embeddings": 49}
GEMMA4 = SIZES | {"head_dim": 24, "num_key_value_heads": 2, "position_embedding_size": 256}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}

_TILED = (
    ("<image>", "<fake_token_around_image>", "<global-img>"),
    "<image>",
    COLOURS | {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}},
)
_QWEN = (
    ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
    "<|vision_start|><|image_pad|><|vision_end|>",
    COLOURS | {"patch_size": 4, "size": {"shortest_edge": 1000, "longest_edge": 4000}},
)
_GEMMA3 = (
    ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
    "<start_of_image>",
    COLOURS | {"size": {"height": 56, "width": 56}, "image_seq_length": 49},
)
_GEMMA4 = (
    ("<|image|>", "<|image>", "<image|>"),
    "<|image|>",
    {"patch_size": 4, "max_soft_tokens": 70, "image_mean": [0] * 3, "image_std": [1] * 3},
)
_MUTUAL = FAMILIES["gemma4_text"] | {"model_type": "gemma4_text", "enable_moe_block": False}
# Each has its family, changes to its config, its tokens, what its template writes, its processor.
FORMS = {
    "idefics3": ("idefics3", {"vision_config": SIZES, "scale_factor": 2}, *_TILED),
    "smolvlm": (
        *("smolvlm", {"vision_config": SIZES, "scale_factor": 3}, *_TILED[:2]),
        _TILED[2] | {"do_image_splitting": False},
    ),
    "qwen3_vl": (
        "qwen3_vl",
        {"vision_config": QWEN | {"deepstack_visual_indexes": [0, 2]}},
        *_QWEN,
    ),
    "qwen3_5": ("qwen3_5", {"vision_config": QWEN}, *_QWEN),
    "gemma3": (
        "gemma3",
        {"vision_config": FAMILIES["gemma3"]["vision_config"] | SIZES | {"image_size": 56}}
        | {"mm_tokens_per_image": 49, "image_token_index": FIRST_ID},
        *_GEMMA3,
    ),
    "gemma4": ("gemma4", {"vision_config": GEMMA4 | {"use_clipped_linears": True}}, *_GEMMA4),
    "gemma4_mutual": (
        "gemma4",
        {"vision_config": GEMMA4 | {"standardize": True}, "text_config": _MUTUAL},
        *_GEMMA4,
    ),
}
# Like some published ones, it takes only lists of parts, and shows no system message's image.
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{% if part.type == 'image' and turn.role != 'system' %}SLOT{% elif part.type == 'text' %}"
    "{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture(width=50, height=37, seed=0):
    """Smooth enough that resizing keeps something to see."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def file_of(image, format="PNG", **settings):
    image.save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(file_of(image)).decode()


def asking(*parts):
    """A conversation of one message, from texts and images."""
    content = [p if isinstance(p, str | dict) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


def write_published(folder, form, **text):
    """Returns a checkpoint, as transformers saves it."""
    family, changes, *_ = FORMS[form]
    text = changes.get("text_config", FAMILIES[family]["text_config"]) | text
    changes = changes | {"text_config": text}
    families.write_published(folder, family, image_token_id=FIRST_ID, **changes)
    if form == "gemma3":  # as it was published
        weights = load_file(path := folder / "model.safetensors")
        renamed = {n.replace("_tower.", "_tower.vision_model."): w for n, w in weights.items()}
        save_file(renamed, path, {"format": "pt"})
    return _with_text_side(folder, form)


def tower_of(form):
    from hloserve.models import towers

    family, changes, _, _, processor = FORMS[form]
    fields = families.config_of(family, **changes)
    build = next(each.build for each in towers.FAMILIES if family in each.model_types)
    settings = towers.family.Settings(fields, fields["vision_config"], processor)
    return build(settings, fields["text_config"]["hidden_size"])


def write_bundle(folder, form):
    """It needs no torch, since it names tensors as our layers do."""
    from hloserve.models.architectures import build_model, read_config
    from hloserve.models.exporting.checkpoint_export import convert, read_checkpoint
    from hloserve.models.exporting.weight_tree import WeightTree

    (family, changes, *_), tower, random = FORMS[form], tower_of(form), np.random.default_rng(0)
    (source := folder / "checkpoint").mkdir(parents=True)
    write_json(source / "config.json", families.config_of(family, **changes))
    write_tokenizer(source)
    config = read_config(_with_text_side(source, form) / "config.json")
    leaves = WeightTree(build_model(config)).leaves | WeightTree({"visual": tower}).leaves
    weights = {
        name: families.random_weight(random, name, leaf.shape, 0).astype(ml_dtypes.bfloat16)
        for name, leaf in leaves.items()
    }
    save_file(weights, source / "model.safetensors")
    (bundle := folder / "bundle").mkdir()
    with mock.patch.object(type(tower), "rules", lambda _: {r"^visual\.": ""}):
        convert(read_checkpoint(source, rules={}), bundle, 32)
    return bundle


def _with_text_side(folder, form):
    _, _, tokens, slot, processor = FORMS[form]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = TEMPLATE.replace("SLOT", slot)
    write_json(folder / "tokenizer_config.json", settings)
    if form.startswith("gemma4"):  # as transformers saves it now
        write_json(folder / "processor_config.json", {"image_processor": processor})
    else:
        write_json(folder / "preprocessor_config.json", processor)
    return folder
