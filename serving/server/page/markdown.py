"""Parses a reply's Markdown into a tree of elements, none of which loads or runs anything."""

import re
from typing import Any

from markdown_it import MarkdownIt

from hloserve.serving.limits import MAX_MARKDOWN_CHARS

Node = str | list[Any]  # a text, or `[tag, attributes, children]`

# It takes no HTML. A reference would let one long URL be repeated thousands of times.
_PARSER = MarkdownIt("js-default", {"maxNesting": 20}).disable(["image", "reference"])
_SAFE_LINK = re.compile(r"(https?|mailto):", re.IGNORECASE)
_MAX_DEPTH = 48  # emphasis nests past the parser's own limit


def markdown_tree(text: str) -> list[Node]:
    top: list[Node] = []
    open_children = [top]
    for block in _PARSER.parse(text[:MAX_MARKDOWN_CHARS]):
        for token in block.children or [block]:
            children = open_children[-1]
            if token.hidden:  # the paragraphs of a tight list
                continue
            if token.nesting < 0:
                open_children.pop()
            elif token.nesting > 0 and len(open_children) > _MAX_DEPTH:
                open_children.append(children)
            elif token.nesting > 0:
                open_children.append([])
                children.append([token.tag, _attributes(token.attrs), open_children[-1]])
            elif token.type in ("fence", "code_block"):
                children.append(["pre", {}, [token.content]])
            elif token.tag:
                children.append([token.tag, {}, [token.content]])
            else:
                children.append(token.content)
    rest = text[MAX_MARKDOWN_CHARS:]
    return [*top, ["pre", {}, [rest]]] if rest else top


def _attributes(given: dict[str, Any]) -> dict[str, Any]:
    if _SAFE_LINK.match(href := given.get("href", "")):
        return {"href": href, "title": href, "target": "_blank", "rel": "noopener noreferrer"}
    return {"start": given["start"]} if "start" in given else {}
