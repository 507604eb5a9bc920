"""Turns keywords into a node's settings."""

import numbers
import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from . import _core
from ._arguments import type_error

Word: TypeAlias = str | bytes | int | float | os.PathLike[str]
Setting: TypeAlias = Word | Sequence[Word] | None


def _text_of(name: str, value: object) -> bytes:
    if isinstance(value, bool):
        return b"true" if value else b"false"
    if isinstance(value, numbers.Real):
        return str(value).encode()
    if isinstance(value, str | bytes | os.PathLike):
        return os.fsencode(value)
    raise type_error(f"the setting {name}", "a string, a number, a bool or a path", value)


def settings_of(keywords: Mapping[str, Setting]) -> list[tuple[str, bytes]]:
    separators = _core.list_separators()
    settings = []
    for keyword, value in keywords.items():
        name = keyword.replace("_", "-")
        if isinstance(value, list | tuple) and name in separators:
            settings.append(
                (name, separators[name].join(_text_of(keyword, each) for each in value))
            )
        elif value is not None:
            settings.append((name, _text_of(keyword, value)))
    return settings
