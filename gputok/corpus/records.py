"""One line of a corpus: the slow and exact way to read it."""

import json


class BadRecord(Exception):
    """The message says what is wrong with it."""


def parse_line(line: bytes, is_json: bool, field: str) -> str:
    try:
        text = line.removesuffix(b"\r").decode()
        if not is_json:
            return text
        record = json.loads(text.removeprefix("\ufeff"), parse_int=float)
        if not isinstance(record, dict):
            raise BadRecord("it is not a JSON object, and JSON Lines has one on each line")
        if field not in record:
            raise BadRecord(f"it has no field {field!r}, only {', '.join(map(repr, record))}")
        if not isinstance(text := record[field], str):
            raise BadRecord(f"its {field!r} is {'null' if text is None else 'not a string'}")
        text.encode()
        return text
    except UnicodeDecodeError:
        raise BadRecord("it is not valid UTF-8") from None
    except UnicodeEncodeError:
        raise BadRecord("its text has a lone surrogate, which UTF-8 cannot hold") from None
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"it is not valid JSON ({getattr(error, 'msg', 'too deep')})") from None
