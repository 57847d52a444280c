"""The table of ways to write a tool call. Each row drives the parser and the grammar."""

import enum
import re


class ToolStyle(enum.Enum):
    """A call is `{"name": …, KEY: {…}}`: anywhere between tags, or else the whole reply."""

    # What shows in a template that writes it, the two tags, and the key.
    TAGGED = r"<tool_call>", "<tool_call>", "</tool_call>", "arguments"
    BARE = r'"parameters\\?": ', "", "", "parameters"

    def __init__(self, sign: str, opening: str, closing: str, key: str) -> None:
        self.sign, self.opening, self.closing, self.key = sign, opening, closing, key

    @classmethod
    def of_template(cls, source: str) -> "ToolStyle | None":
        style = next((each for each in cls if re.search(each.sign, source)), None)
        writes_xml = "<function=" in source or "<arg_key>" in source
        return None if style and style.opening and writes_xml else style


CALL_TAGS = frozenset(tag for each in ToolStyle for tag in (each.opening, each.closing) if tag)
