"""toJSON and fromJSON."""

import json
import re
from collections.abc import Iterator
from typing import cast

from agent.workflow.expressions.errors import (
    MAX_JSON_DEPTH,
    MAX_RESULT,
    ExpressionError,
    too_large,
)
from agent.workflow.expressions.values import Value, is_scalar, members, to_number, to_text

# GitHub's reader takes more than JSON, and workflows rely on it: a matrix is often a Python list,
# printed. Quotes and comments also match unclosed, so that no text is scanned twice.
_LOOSE = r"""(?xs)
      (?P<standard> "(?>(?:[^"\\]++|\\.)*)"? )
    | '(?P<single_quoted> (?>(?:[^'\\]++|\\.)*) )'?
    | (?P<word> [\w$]++ ) (?P<colon> \s*+: )?
    | /\*.*?(?:\*/|\Z) | //[^\n]* | ,(?=\s*+[\]}])
"""
_REQUOTED = {'"': '\\"', "\\'": "'"}


def to_json(value: Value) -> str:
    """JSON indented by two, with numbers written as they are in text."""
    pieces, size = [], 0
    for piece in _write(value, "\n"):
        size += len(piece)
        if size > MAX_RESULT:
            raise too_large(MAX_RESULT)
        pieces.append(piece)
    return "".join(pieces)


def _write(value: Value, newline: str) -> Iterator[str]:
    inner = newline + "  "
    if isinstance(value, dict) and value:
        for position, (key, item) in enumerate(value.items()):
            yield f"{',' if position else '{'}{inner}{json.dumps(key, ensure_ascii=False)}: "
            yield from _write(item, inner)
        yield newline + "}"
    elif isinstance(value, list) and value:
        for position, item in enumerate(value):
            yield ("," if position else "[") + inner
            yield from _write(item, inner)
        yield newline + "]"
    elif isinstance(value, int | float):
        yield to_text(value)
    else:
        yield json.dumps(value, ensure_ascii=False)


def from_json(text: str) -> Value:
    if not text.strip():
        raise ExpressionError("evaluation", "fromJSON was given empty text.")
    try:
        value = _read(text)
        json.dumps(value, ensure_ascii=False).encode()  # or it could be neither stored nor sent
    except UnicodeEncodeError:
        problem = "fromJSON was given a \\u escape that is half of a character."
        raise ExpressionError("evaluation", problem) from None
    except json.JSONDecodeError as error:
        raise ExpressionError("evaluation", f"fromJSON was given bad JSON: {error}.") from None
    except RecursionError:
        raise _too_deep() from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        if all(map(is_scalar, level)):
            return value
        level = [member for container in level for member in members(container)]
    raise _too_deep()


def _read(text: str) -> Value:
    decoder = json.JSONDecoder(parse_int=to_number, parse_float=to_number, strict=False)
    try:
        return cast(Value, decoder.decode(text))
    except json.JSONDecodeError:
        return cast(Value, decoder.decode(re.sub(_LOOSE, _standardise, text)))


def _standardise(match: re.Match[str]) -> str:
    if (text := match["single_quoted"]) is not None:
        return '"' + re.sub(r'\\.|"', lambda found: _REQUOTED.get(found[0], found[0]), text) + '"'
    if match["colon"]:
        return f'"{match["word"]}":'
    return match["standard"] or match["word"] or ""


def _too_deep() -> ExpressionError:
    return ExpressionError("evaluation", f"The JSON is nested over {MAX_JSON_DEPTH} levels deep.")
