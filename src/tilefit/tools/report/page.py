"""Puts the page together."""

from __future__ import annotations

from tilefit.artifact.contents import Contents
from tilefit.compiler.request import Request


def module_page(contents: Contents, title: str) -> str:
    return ""


def source_page(request: Request, title: str) -> str:
    return ""
