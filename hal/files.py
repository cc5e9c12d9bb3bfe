"""Reads the files that users give us."""

import json
from pathlib import Path
from typing import Any


def read_json(path: Path) -> Any:
    """In any Unicode encoding. A key given twice is an error, since either value may be the one meant."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"the key {repeated[0]!r} appears twice in one object")
        return dict(pairs)

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=unique)
    except OSError as error:
        raise ValueError(f"{path} can't be read: {error.strerror}") from None
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
