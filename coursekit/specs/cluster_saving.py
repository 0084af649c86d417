"""Writing a calibration into a user's cluster file, and leaving the rest of it exactly as it was."""

from collections.abc import Mapping
from pathlib import Path

import tomlkit
import webencodings
from tomlkit.exceptions import TOMLKitError

from coursekit.errors import InputError
from coursekit.saving import draft_of
from coursekit.specs.cluster_file import read_cluster_file
from coursekit.specs.cluster_text import VERSION
from coursekit.specs.names import find
from coursekit.textfiles import FilePath, display_name


def save_calibration(path: FilePath, factors: Mapping[str, float], *, base: str | None = None) -> None:
    """Set `factors` in the file's [calibration] section. A file that does not exist is started from `base`."""
    target = Path(path).expanduser().resolve()
    try:
        content = target.read_bytes() if target.exists() else f'version = {VERSION}\nbase = "{base}"\n'.encode()
        text, encoding = webencodings.decode(content, "utf-8", errors="surrogateescape")
        mark = content.removesuffix(webencodings.encode(text, encoding, "surrogateescape"))
        with draft_of(path) as draft:
            draft.write_bytes(mark + webencodings.encode(_edited(text, factors), encoding, "surrogateescape"))
            read_cluster_file(draft)
    except (OSError, TOMLKitError, UnicodeError, InputError) as error:
        cause = getattr(error.__context__ or error, "strerror", None) or "it is not plain TOML"
        lines = ", ".join(f"{key} = {value}" for key, value in factors.items())
        advice = f"It is unchanged. Put these in a [calibration] section yourself: {lines}."
        raise InputError(f"{display_name(path)}: cannot edit it: {cause}. {advice}") from None


def _edited(text: str, factors: Mapping[str, float]) -> str:
    document = tomlkit.parse(text.replace("\r\n", "\n"))
    name = find("calibration", document) or "calibration"
    if name not in document:
        document[name] = tomlkit.table().comment("From coursekit calibrate. Each figure multiplies the model's own.")
    section = document.item(name)
    assert isinstance(section, dict)
    for key, value in factors.items():
        section[find(key, section) or key] = value
    return tomlkit.dumps(document).replace("\n", "\r\n" if "\r\n" in text else "\n")
