"""What the checks share."""

import argparse
from importlib import metadata

LONG_TEXT = "The quick brown fox, naïvely, jumps over 12 lazy dogs. 你好，世界 🙂\n" * 500


def model_argument(description: str | None) -> str:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="the name or folder of a chat model. Its weights are not read",
    )
    return parser.parse_args().model


def compare(package: str, what: str, found: object, expected: object) -> None:
    """Prints a line for the check, and ends the program if it failed. An empty result is a failure."""
    label = f"{package} {metadata.version(package)}: {what}"
    if not expected or found != expected:
        raise SystemExit(f"{label}: FAILED\n{found!r:.400}, not\n{expected!r:.400}")
    print(f"{label}: ok", flush=True)
