"""From what other tools print to typed records. The tool is recognised from the content, never from the file's name.

`registry` offers a file to every tool's `scanner`, and each makes a `record` of what it knows. The rest of the file is
counted by `unknown_lines`. Most other modules are one tool's.
"""

from coursekit.readers.nccl_tests.run import NcclTestsRun
from coursekit.readers.record import Record
from coursekit.readers.registry import read, read_sweeps, read_text, read_trace
from coursekit.readers.torch_trace import Span, Trace

__all__ = ["NcclTestsRun", "Record", "Span", "Trace", "read", "read_sweeps", "read_text", "read_trace"]
