"""The tokenizer and chat template of a GGUF file.

llama.cpp's server finds control tokens anywhere in a prompt, and cannot remove an escape. So the
three that ordinary text holds, `<s>`, `</s>` and `<unk>`, get spellings that it does not.
"""

import json
from pathlib import Path

import gguf
from gguf import TokenType
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..model.chat import BREAK, Prompter, end_ids
from ..model.pieces import RESERVED, USER_DEFINED, Pieces

PRE_TOKENIZERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}
RESPELLED = ("<s>", "</s>", "<unk>")
MARK = "\ufdd2"  # a Unicode noncharacter, which the template removes from messages


def add_tokenizer(
    writer: gguf.GGUFWriter,
    tokenizer: PreTrainedTokenizerBase,
    settings: GenerationConfig,
    size: int,
) -> None:
    if len(tokenizer) > size:
        raise ValueError(f"The tokenizer has {len(tokenizer)} tokens, but the model only {size}.")
    known = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = [TokenType.NORMAL] * len(known) + [TokenType.UNUSED] * (size - len(known))
    for index, token in tokenizer.added_tokens_decoder.items():
        is_control = token.special or RESERVED.fullmatch(token.content)
        kinds[index] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    file = Path(getattr(tokenizer, "vocab_file", None) or "")
    if file.suffix == ".model" and file.is_file():
        add_pieces(writer, Pieces(file.read_bytes(), str(file)), kinds)
    else:
        add_merges(writer, json.loads(tokenizer.backend_tokenizer.to_str()))

    template = tokenizer.get_chat_template() if tokenizer.chat_template else None
    if template and template == getattr(tokenizer, "own_template", None):
        known = [MARK + token if token in RESPELLED else token for token in known]
        template = own_template(template, Prompter(tokenizer, settings).markers)
    if template:
        writer.add_chat_template(template)
    writer.add_token_list(known + [f"[PAD{index}]" for index in range(len(known), size)])
    writer.add_token_types(kinds)
    for name in ("bos", "eos", "unk", "pad"):
        if (index := getattr(tokenizer, f"{name}_token_id")) is not None:
            getattr(writer, f"add_{name}_token_id")(index)
    others = [
        index for index in dict.fromkeys(end_ids(settings)) if index != tokenizer.eos_token_id
    ]
    if len(others) > 2:
        raise ValueError(
            f"GGUF has room for three end tokens, and the model has {len(others) + 1}."
        )
    for add, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(index)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)


def own_template(template: str, markers: dict[str, str]) -> str:
    """Escapes nothing but `<reserved_`, which only an attempt to forge a turn holds."""
    for token in RESPELLED:
        template = template.replace(f" | replace('{token}', '<{BREAK}{token[1:]}')", "")
    template = template.replace(
        "text = message.content", f"text = message.content | replace('{MARK}', '')"
    )
    return (
        "".join(f"{{%- set {name} = {text!r} -%}}\n" for name, text in markers.items()) + template
    )


def add_pieces(writer: gguf.GGUFWriter, model: Pieces, kinds: list[TokenType]) -> None:
    trainer, spec = model.proto.trainer_spec, model.proto.normalizer_spec
    if (
        trainer.model_type != trainer.BPE
        or spec.precompiled_charsmap
        or spec.remove_extra_whitespaces
    ):
        raise ValueError("For GGUF, tokenizer.model must be BPE with no normalisation.")
    for index, (_, kind, _) in enumerate(model.pieces):
        # llama.cpp would add the leading space after each user-defined character, such as a comma.
        if kinds[index] == TokenType.NORMAL and not (
            spec.add_dummy_prefix and kind == USER_DEFINED
        ):
            kinds[index] = TokenType(kind)
    scores = [score for _, _, score in model.pieces]
    writer.add_tokenizer_model("llama")
    writer.add_token_scores(scores + [0.0] * (len(kinds) - len(scores)))
    writer.add_add_space_prefix(spec.add_dummy_prefix)


def add_merges(writer: gguf.GGUFWriter, backend: dict) -> None:
    steps = (backend["pre_tokenizer"] or {}).get("pretokenizers", [backend["pre_tokenizer"]])
    if (pre := PRE_TOKENIZERS.get(tuple(step["type"] for step in steps if step))) is None:
        raise ValueError("For GGUF, the tokenizer must be GPT-2's kind or have a tokenizer.model.")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_merges([" ".join(pair) for pair in backend["model"]["merges"]])
