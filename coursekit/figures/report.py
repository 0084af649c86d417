"""A diagnosis as one HTML file that needs nothing else: no script, no font and no picture is fetched."""

import base64
from html import escape
from pathlib import Path

from matplotlib.figure import Figure

from coursekit import __version__, textfiles
from coursekit.diagnosis import Diagnosis
from coursekit.diagnosis.inputs import REPORT_MARK, begins_with
from coursekit.errors import InputError
from coursekit.figures.report_plots import plots
from coursekit.figures.style import as_png, styled
from coursekit.saving import write_whole

_MOST_RECORDS = 200
_STYLE = """
:root { color-scheme: light dark }
body { font: 16px/1.45 system-ui, sans-serif; max-width: 54em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.6em } h2 { font-size: 1.2em; margin-top: 1.8em }
code { padding: .05em .25em; border-radius: 3px }
figure { margin: 1.5em 0 } img { width: 100%; max-width: 44em; background: white; border-radius: 4px }
figcaption, footer { font-size: .9em; opacity: .8; overflow-wrap: anywhere }
pre { white-space: pre-wrap; overflow-wrap: anywhere; font-size: .85em }
"""


def report(diagnosis: Diagnosis) -> str:
    figures = "".join(_figure(figure, caption) for figure, caption in plots(diagnosis))
    shown, rest = diagnosis.records[:_MOST_RECORDS], len(diagnosis.records) - _MOST_RECORDS
    lines = [textfiles.printable(line) for record in shown for line in [*str(record).split("\n"), ""]]
    records = escape("\n".join(lines)) + (f"\nand {rest:,} more." if rest > 0 else "")
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
{REPORT_MARK} {__version__}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Cluster diagnosis</title><style>{_STYLE}</style></head>
<body><h1>Cluster diagnosis</h1>
{diagnosis._repr_html_()}
{"<h2>Plots</h2>" * bool(figures)}{figures}
<h2>What was read</h2><details><summary>Each record</summary><pre>{records}</pre></details>
<footer><p>Written by coursekit {__version__}. A fault is broken or fails a check that was asked for, a warning may be
by design, and a note only informs.</p></footer>
</body></html>
"""


def save_report(diagnosis: Diagnosis, path: textfiles.FilePath) -> None:
    file = Path(path).expanduser()
    if file.is_file() and file.stat().st_size and not begins_with(file, REPORT_MARK):
        raise InputError(f"{textfiles.display_name(path)}: this file exists and is not a report, so it was left alone.")
    write_whole(path, report(diagnosis), make_folder=False)


def _figure(figure: Figure, caption: str) -> str:
    with styled():
        picture = as_png(figure, dpi=140, facecolor="white")
    text, data = escape(textfiles.printable(caption)), base64.b64encode(picture).decode()
    return f'<figure><img alt="{text}" src="data:image/png;base64,{data}"><figcaption>{text}</figcaption></figure>'
