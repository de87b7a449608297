"""Chat templates. They come with a download, so they run in Jinja's sandbox."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tilefit.errors import Error
from tilefit.files.text import read_text
from tilefit.ir.cached import cached_property
from tilefit.wording import reason


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _environment() -> ImmutableSandboxedEnvironment:
    """With the settings and names that `transformers` gives templates."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    return environment


class ChatTemplate:
    def __init__(self, source: str, path: Path, special_tokens: Mapping[str, str]) -> None:
        self._source, self._path, self._special_tokens = source, path, special_tokens

    @cached_property
    def _template(self) -> Template:
        """Parsed only when it is used, so that a raw prompt gets around a damaged one."""
        try:
            return _environment().from_string(self._source)
        except Exception as error:
            raise Error(f"{self._path}: the chat template is damaged: {reason(error)}") from None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation, up to where the assistant's next words go."""
        names = {"messages": messages, "add_generation_prompt": True, "tools": None}
        template = self._template
        try:
            return template.render({**self._special_tokens, **names})
        except Exception as error:  # a template is a program, and may fail in any way
            raise Error(f"{self._path}: the chat template fails: {reason(error)}") from None


def read_template(
    folder: Path, tokenizer_config: Mapping[str, Any], special_tokens: Mapping[str, str]
) -> ChatTemplate | None:
    path = folder / "chat_template.jinja"
    if os.path.lexists(path):
        return ChatTemplate(read_text(path, "a chat template"), path, special_tokens)
    path = folder / "tokenizer_config.json"
    match tokenizer_config.get("chat_template"):
        case None:
            return None
        case str(source):
            return ChatTemplate(source, path, special_tokens)
        case list(named):
            for each in named:
                match each:
                    case {"name": "default", "template": str(source)}:
                        return ChatTemplate(source, path, special_tokens)
    raise Error(f"{path}: `chat_template` is neither a template nor a list with a default one")
