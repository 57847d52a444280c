"""The ways in which models write reasoning and calls. `forms.py` explains the notation.

A template gets the rows that read its own samples back. Among equals, the earlier row wins.
"""

from dataclasses import replace

from hloserve.serving.dialects.forms import CallForm, Envelope, Literals, Parameters, ThoughtForm

THOUGHT_FORMS = {
    "think": ThoughtForm("<think>", "</think>"),
    "granite": ThoughtForm("<think>", "</think>", marks=("<response>", "</response>")),
    "seed": ThoughtForm("<seed:think>", "</seed:think>"),
    "hunyuan": ThoughtForm("<think:opensource>", "</think:opensource>"),
    "minimax_m3": ThoughtForm("<mm:think>", "</mm:think>", headers=("</mm:think>",)),
    "mistral": ThoughtForm("[THINK]", "[/THINK]"),
    "gemma": ThoughtForm("<|channel>thought", "<channel|>"),
    "apertus": ThoughtForm("<|inner_prefix|>", "<|inner_suffix|>"),
    "apriel": ThoughtForm(
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        marks=("[END FINAL RESPONSE]",),
    ),
    "cohere": ThoughtForm(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        marks=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    "kimi_k3": ThoughtForm(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        marks=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    "harmony": ThoughtForm(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        marks=(
            "<|start|>assistant",
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
            "<|end|>",
            "<|call|>",
        ),
        reopening="<|start|>assistant<|channel|>analysis<|message|>",
    ),
    "muse": ThoughtForm(
        "to=self<|message|>",
        "<|eom|>",
        marks=("<|start|>assistant", "to=user<|message|>", "<|eom|>"),
        reopening="<|start|>assistant to=self<|message|>",
    ),
    "solar": ThoughtForm(
        "<|think|>", "<|end|>", marks=("<|begin|>assistant", "<|content|>", "<|end|>", "<|calls|>")
    ),
}

_PYTHON = Literals("()", "=", has_bare_keys=True, is_python=True)
_GEMMA = Literals("{}", ":", ",", has_bare_keys=True, quote='<|"|>')
_COHERE = Envelope("tool_name", "parameters")


def _listed(opening: str, closing: str = "") -> CallForm:
    return CallForm("{call}", opening=f"{opening}[", separator=", ", closing=f"]{closing}")


def _invoked(prefix: str, section: str, attribute: str = "") -> CallForm:
    parameter = f'<{prefix}parameter name="{{key}}"{attribute}>{{value}}</{prefix}parameter>\n'
    call = f'<{prefix}invoke name="{{name}}">\n{{arguments}}</{prefix}invoke>\n'
    return CallForm(call, Parameters(parameter), f"<{section}>\n", closing=f"</{section}>")


def _dsml(prefix: str, section: str) -> CallForm:
    return _invoked(prefix, prefix + section, ' string="{is_string}"')


def _deepseek(call: str, separator: str) -> CallForm:
    return CallForm(
        f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>",
        opening="<｜tool▁calls▁begin｜>",
        separator=separator,
        closing="<｜tool▁calls▁end｜>",
    )


def _keyed(gap: str, suffix: str = "") -> Parameters:
    key, value = f"arg_key{suffix}", f"arg_value{suffix}"
    return Parameters(f"<{key}>{{key}}</{key}>{gap}<{value}>{{value}}</{value}>{gap}")


def _harmony(recipient: str, rest: str = " <|constrain|>json") -> str:
    return f"{recipient}to=functions.{{name}}{{any:{rest}}}<|message|>{{arguments}}"


_IN_ROLE = "<|channel|>commentary <|constrain|>json"

CALL_FORMS = {
    # JSON in tags
    "hermes": CallForm("<tool_call>\n{call}\n</tool_call>", separator="\n"),
    "minimax_m1": CallForm("{call}\n", opening="<tool_calls>\n", closing="</tool_calls>"),
    "apriel": _listed("<tool_calls>", "</tool_calls>"),
    "nemotron": _listed("<TOOLCALL>", "</TOOLCALL>"),
    "mistral_list": _listed("[TOOL_CALLS]"),
    "apertus": replace(_listed("<|tools_prefix|>", "<|tools_suffix|>"), envelope=Envelope("")),
    "cohere": CallForm(
        "{call}",
        opening="<|START_ACTION|>[\n    ",
        separator=",\n    ",
        closing="\n]<|END_ACTION|>",
        envelope=replace(_COHERE, index_key="tool_call_id"),
    ),
    "command_r": replace(_listed("Action:\n```json\n", "\n```"), envelope=_COHERE, is_tagged=False),
    "gigachat": CallForm("<|function_call|>{call}", is_single=True),
    "gigachat_role": CallForm(
        "<|message_sep|>\n\nfunction call<|role_sep|>\n{call}", is_single=True
    ),
    # Bare JSON
    "llama": CallForm(
        "{call}",
        separator="; ",
        envelope=Envelope("name", "parameters"),
        is_anchored=True,
        is_tagged=False,
        is_single=True,
    ).also(opening="<|python_tag|>", is_anchored=False, is_tagged=True),
    # A name, then JSON
    "mistral": CallForm("[TOOL_CALLS]{name}{any}[ARGS]{arguments}"),
    "deepseek_v3": _deepseek("function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```", "\n"),
    "deepseek_v31": _deepseek("{name}<｜tool▁sep｜>{arguments}", ""),
    "kimi_k2": CallForm(
        "<|tool_call_begin|>{name:functions.}:{index}"
        "<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    "solar": CallForm(
        "<|tool_call:begin|>{any:call}<|tool_call:name|>{name}"
        "<|tool_call:args|>{arguments}<|tool_call:end|>",
        opening="<|tool_calls|>",
    ),
    "functionary": CallForm("<function={name}>{arguments}</function>"),
    "functionary_v32": CallForm(
        "{name}\n{arguments}",
        separator=">>>",
        is_anchored=True,
        is_tagged=False,
        headers=("all\n",),
    ).also(opening=">>>", is_anchored=False),
    # XML parameters
    "qwen_xml": CallForm(
        "<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
        Parameters("<parameter={key}>\n{value}\n</parameter>\n"),
        separator="\n",
    ).also(call="<function={name}>\n{arguments}</function>\n</tool_call>"),
    "seed": CallForm(
        "<seed:tool_call>\n<function={name}>\n{arguments}</function>\n</seed:tool_call>",
        Parameters("<parameter={key}>{value}</parameter>\n"),
        separator="\n",
    ),
    "minicpm": CallForm(
        '<function name="{name}">{arguments}</function>',
        Parameters('<param name="{key}">{value}</param>', verbatim=("<![CDATA[", "]]>")),
        separator="\n",
    ),
    "minimax_m2": _invoked("", "minimax:tool_call"),
    "muse": replace(
        _invoked("atem:", "atem:function_calls"), marks=("to={name}<|message|>",), is_single=True
    ),
    "deepseek_v32": _dsml("｜DSML｜", "function_calls"),
    "deepseek_v4": _dsml("｜DSML｜", "tool_calls"),
    "deepseek_v41": _dsml("｜DSML｜ ", "calls"),
    "kimi_k3": CallForm(
        '<|open|>call tool="{name}" index="{index}"<|sep|>{arguments}<|close|>call<|sep|>',
        Parameters(
            '<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>'
        ),
        opening="<|open|>tools<|sep|>",
        closing="<|close|>tools<|sep|>",
    ),
    # Key and value tags
    "glm": CallForm("<tool_call>{name}\n{arguments}</tool_call>", _keyed("\n"), separator="\n"),
    "glm_compact": CallForm("<tool_call>{name}{arguments}</tool_call>", _keyed("")),
    "hunyuan": CallForm(
        "<tool_call:opensource>{name}<tool_sep:opensource>\n{arguments}</tool_call:opensource>\n",
        _keyed("\n", ":opensource"),
        opening="<tool_calls:opensource>\n",
        closing="</tool_calls:opensource>",
    ),
    # Python calls
    "python": CallForm(
        "{name}{arguments}", _PYTHON, "[", ", ", "]", is_anchored=True, is_tagged=False
    ).also(
        opening="<|python_start|>[", closing="]<|python_end|>", is_anchored=False, is_tagged=True
    ),
    "lfm": CallForm(
        "{name}{arguments}", _PYTHON, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"
    ),
    # Gemma's
    "gemma": CallForm("<|tool_call>call:{name}{arguments}<tool_call|>", _GEMMA),
    # Harmony's channels: the recipient follows the channel or the role
    "harmony": CallForm(_harmony("<|channel|>commentary "), is_single=True)
    .also(call=_harmony("<|channel|>analysis "))
    .also(call=_harmony("<|start|>assistant ", _IN_ROLE))
    .also(call=_harmony("", _IN_ROLE), is_anchored=True),
}

PLAIN_CALLS = CALL_FORMS["hermes"]  # what a model is told, if its template writes no calls

# Clients write these in their messages and read them in completions, so they are always text.
TEXT_TAGS = frozenset({"<think>", "</think>", "<tool_call>", "</tool_call>"})
