"""A small tokenizer of Llama 2's kind: `▁` before the text and for spaces, and byte fallback."""

import string

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from tests.checkpoints import write_json

SPECIALS = ["<unk>", "<s>", "</s>"]
MERGES = [("▁", "a"), ("▁", "h"), ("h", "i"), ("▁h", "i"), ("▁", "{"), ("{", '"')]
PIECES = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
PIECES += [*string.ascii_lowercase, *'{}":', *map("".join, MERGES)]
TEMPLATE = "{{ bos_token }}{% for turn in messages %}{{ turn.content }}{{ eos_token }}{% endfor %}"


def ids(*pieces):
    return [PIECES.index(piece) for piece in pieces]


def write_llama2_tokenizer(folder, normalized=False, **settings):
    vocab = {piece: index for index, piece in enumerate(PIECES)}
    model = models.BPE(vocab, MERGES, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    backend = Tokenizer(model)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_tokens([AddedToken(s, special=True, normalized=normalized) for s in SPECIALS])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.save(str(folder / "tokenizer.json"))
    usual = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", usual | settings)
    return folder
