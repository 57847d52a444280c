"""Small chat templates with the conventions of the model families that hloserve knows."""

TAGGED = """\
{% if tools %}<|im_start|>system
Call with <tool_call>JSON</tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for turn in messages %}
<|im_start|>{{ turn.role }}
{% if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}
{{ turn.content }}
{%- for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{{ cue }}
{%- endif %}"""

BARE = """\
{{ bos_token }}
{%- if tools %}Answer as {"name": …, "parameters": …} with {{ tools | tojson(indent=1) }}{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content | trim }}
{%- if m.tool_calls | length > 1 %}{{ raise_exception("one call a turn") }}{% endif %}
{%- for call in m.tool_calls %}
{{ {"name": call.function.name, "parameters": call.function.arguments} | tojson }}
{%- endfor %}<|im_end|>{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"""

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Tells <b>today's</b> weather, in °C",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "北京"]}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
