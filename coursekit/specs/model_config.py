"""Finding and opening a Hugging Face `config.json`."""

import json
import os
from pathlib import Path

from coursekit.errors import InputError
from coursekit.specs.architectures import shape_of
from coursekit.specs.llms import LLM
from coursekit.textfiles import FilePath, display_name, printable, read_text

MAX_FILE_SIZE = 5_000_000


def looks_like_a_config(name: str) -> bool:
    # os.path.exists, unlike Path.exists, answers False for a name that the system cannot even look up.
    return name == "-" or "/" in name or name.lower().endswith(".json") or os.path.exists(name)  # noqa: PTH110


def read_config(path: FilePath) -> LLM:
    """A decoder-only transformer, from the file or the folder that holds it. Nothing is downloaded."""
    if os.path.isdir(path):  # noqa: PTH112
        path = Path(path, "config.json")
    elif path != "-" and not str(path).lower().endswith(".json") and not os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{display_name(path)}: no such file. For a model on a hub, download its config.json first.")
    text = read_text(path, limit=MAX_FILE_SIZE)
    try:
        config = json.loads(text)
        if not isinstance(config, dict):
            raise InputError("this is not a model's config: it must be a JSON object.")
        name = Path(path).resolve().parent.name if Path(path).stem == "config" else Path(path).stem
        name = config.get("_name_or_path") or (config.get("model_type") if name == "-" else name) or "this model"
        return shape_of(config, printable(str(name))[:60])
    except json.JSONDecodeError as error:
        raise InputError(f"{display_name(path)}: line {error.lineno}: this is not valid JSON: {error.msg}.") from None
    except InputError as error:
        raise InputError(f"{display_name(path)}: {printable(str(error)[:300])}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{display_name(path)}: it is nested too deeply, or holds an enormous number.") from None
