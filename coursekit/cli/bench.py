"""`coursekit bench`: time collectives, and print nccl-tests' table."""

import contextlib
import io
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from coursekit.cli.options import PLOT_FORMATS
from coursekit.errors import InputError, whole_number

if TYPE_CHECKING:
    from coursekit.runtime.benchmark.cases import BenchRequest
    from coursekit.runtime.benchmark.session import BenchRun, ResultFile

_INTERRUPTED = 130
_ROWS_SAVED_SINGLY = 200  # after these, a long sweep is saved once in as many rows


def bench(
    collective: Annotated[
        str,
        typer.Argument(
            help="all_reduce, all_gather, reduce_scatter, alltoall, broadcast, reduce, gather, scatter, sendrecv, all."
        ),
    ] = "all_reduce",
    ranks: Annotated[
        int | None, Option("--ranks", "-g", metavar="N", help="Ranks. Default: one for each GPU, or 2 to 4 on CPUs.")
    ] = None,
    first: Annotated[
        str | None,
        Option("-b", "--minbytes", metavar="SIZE", help="First size. K, M, G are powers of 1024. Default: 8."),
    ] = None,
    last: Annotated[
        str | None, Option("-e", "--maxbytes", metavar="SIZE", help="Last size. Default: what suits this machine.")
    ] = None,
    factor: Annotated[
        int | None, Option("-f", "--stepfactor", metavar="K", help="Multiply the size by K each row. Default: 2.")
    ] = None,
    step: Annotated[
        str | None, Option("-i", "--stepbytes", metavar="SIZE", help="Add this much each row, in place of -f.")
    ] = None,
    repeats: Annotated[
        int | None, Option("-n", "--iters", metavar="N", help="Timed calls for each size. Default: 20, or 1 emulated.")
    ] = None,
    warmup: Annotated[
        int | None,
        Option("-w", "--warmup_iters", metavar="N", help="Untimed calls before those. Default: 5, or 0 emulated."),
    ] = None,
    checks: Annotated[int, Option("-c", "--check", metavar="N", help="Calls whose values are checked.")] = 1,
    data_type: Annotated[
        str,
        Option(
            "-d", "--datatype", metavar="TYPE", help="int8, uint8, int32, int64, half, float, double, bfloat16, all."
        ),
    ] = "float",
    reduction: Annotated[str, Option("-o", "--op", metavar="OP", help="sum, prod, max, min, avg or all.")] = "sum",
    root: Annotated[str, Option("-r", "--root", metavar="RANK", help="The root rank, or all.")] = "0",
    timeout: Annotated[float, Option("-T", "--timeout", metavar="SECONDS", help="The deadline for one row.")] = 300,
    json_file: Annotated[Path | None, Option("--json", "-J", metavar="FILE", help="Save the results as JSON.")] = None,
    plot_file: Annotated[Path | None, Option("--plot", metavar="FILE", help="Save a .png, .svg or .pdf plot.")] = None,
    emulate: Annotated[
        str | None, Option("--emulate", metavar="SYSTEM", help="Emulate a system, such as h100-sxm, or a cluster file.")
    ] = None,
    slowdown: Annotated[
        float | None,
        Option(
            "--slowdown", metavar="K", help="How many times slower the emulated links run. Default: to about 20 MB/s."
        ),
    ] = None,
) -> None:
    """Time and check a collective over a range of sizes.

    The flags and the table follow nccl-tests. Under torchrun it uses torchrun's ranks, on any number of nodes.
    It exits 1 if a value is wrong or a rank fails.
    """
    from coursekit.runtime.benchmark.cases import parse_request
    from coursekit.runtime.benchmark.ranks import under_torchrun
    from coursekit.runtime.benchmark.session import ResultFile, say

    # Under torchrun every rank runs this command, and one speaks for them all.
    leads = not under_torchrun() or os.environ["RANK"] == "0"
    with _one_complaint_per_node(under_torchrun() and os.environ["LOCAL_RANK"] != "0"):
        request = parse_request(
            collective,
            first=first,
            last=last,
            factor=factor,
            step=step,
            data_type=data_type,
            reduction=reduction,
            root=root,
            warmup=(5 if emulate is None else 0) if warmup is None else warmup,
            repeats=(20 if emulate is None else 1) if repeats is None else repeats,
            checks=checks,
        )
        if not timeout > 0:
            raise InputError(f"-T must be a number of seconds above zero, not {timeout:g}.")
        if emulate is None and slowdown is not None:
            raise InputError("--slowdown needs --emulate.")
        if emulate is not None and under_torchrun():
            raise InputError("--emulate starts ranks of its own, so run it without torchrun.")
        if leads:
            _check_outputs(json_file, plot_file)
        data = ResultFile(json_file, mark=b'"coursekit-sweeps"') if json_file and leads else None
        plot = ResultFile(plot_file) if plot_file and leads else None
        with _stop_signals(signal.default_int_handler):
            session, status = _measure(request, ranks, timeout, leads, emulate, slowdown, data)
            with _stop_signals(signal.SIG_IGN):  # a hang-up comes from the terminal, and again from the shell
                if leads and session and session.rows:
                    status = _save(session, data, plot) or status
    if leads and session and session.wrong:
        say(f"{session.wrong:,} values were wrong. Do not trust this machine's collectives.")
        status = status or 1
    raise typer.Exit(status)


@contextlib.contextmanager
def _stop_signals(handler: Callable[..., None] | signal.Handlers) -> Iterator[None]:
    """A scheduler sends SIGTERM, and a dropped ssh SIGHUP. One that is ignored, as under nohup, stays so."""
    numbers = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    previous = {each: signal.signal(each, handler) for each in numbers if signal.getsignal(each) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def _measure(
    request: "BenchRequest",
    ranks: int | None,
    timeout: float,
    leads: bool,
    emulate: str | None,
    slowdown: float | None,
    data: "ResultFile | None",
) -> "tuple[BenchRun | None, int]":
    """Whatever was measured, and the exit status."""
    from coursekit.runtime import RanksStuck, RunError
    from coursekit.runtime.backend import MOST_RANKS
    from coursekit.runtime.benchmark.ranks import emulated_ranks, own_ranks, torchrun_ranks, under_torchrun
    from coursekit.runtime.benchmark.session import BenchRun, Console, say
    from coursekit.runtime.forkserver import require_support

    if ranks is not None:
        whole_number(ranks, "--ranks", most=None if under_torchrun() else MOST_RANKS)
    request.sizes(request.first)  # refuses too long a sweep before any rank starts
    console, session = Console(silent=not leads), None
    try:
        require_support()
        console.status("Starting the ranks")
        with contextlib.ExitStack() as stack:
            if under_torchrun():
                group = stack.enter_context(torchrun_ranks(ranks, timeout))
            elif emulate is None:
                group = own_ranks(ranks, timeout)
            else:
                group = emulated_ranks(emulate, slowdown, ranks, timeout)
            session = BenchRun(request, group)
            session.run(console.show, console.starting, lambda: _save_so_far(session, data))
    except (KeyboardInterrupt, RunError) as error:
        console.clear()
        done = f" after {len(session.rows)} of {session.total} rows" if session else ""
        if isinstance(error, RanksStuck) and session:
            say(f"stopped{done}: {error.headline}. If the links are only slow, raise -T.")
            return session, 1
        if isinstance(error, RunError):
            say(f"stopped{done}: {error}" if session else str(error))
            return session, 1
        if leads:
            say(f"interrupted{done}.")
        return session, _INTERRUPTED
    finally:
        console.clear()
    return session, 0


@contextlib.contextmanager
def _one_complaint_per_node(defers: bool) -> Iterator[None]:
    try:
        yield
    except InputError:
        if defers:
            # torchrun ends this process when its neighbour exits with the same message.
            time.sleep(10)
        raise


def _check_outputs(json_file: Path | None, plot_file: Path | None) -> None:
    if plot_file and plot_file.suffix.lower() not in PLOT_FORMATS:
        raise InputError(f"--plot {plot_file}: the name must end in .png, .svg or .pdf.")
    if json_file and plot_file and json_file.resolve() == plot_file.resolve():
        raise InputError(f"--json and --plot both name {json_file}.")
    for flag, file in (("--json", json_file), ("--plot", plot_file)):
        if file is None:
            continue
        if file.name.startswith("-"):
            raise InputError(f"{flag} needs a file name, not {file}. The table goes to standard output.")
        try:
            if (file := file.expanduser()).is_fifo():  # opening it now would end its reader
                continue
            if not file.parent.is_dir():
                raise InputError(f"{flag} {file}: there is no folder {file.parent}.")
            if file.exists():
                file.open("ab").close()
            if file.is_file() or not file.exists():
                tempfile.TemporaryFile(dir=file.resolve().parent).close()
        except OSError as error:
            raise InputError(f"{flag} {file}: cannot write there: {error.strerror}.") from None


def _save_so_far(session: "BenchRun", data: "ResultFile | None") -> None:
    rows = len(session.rows)
    if data and not data.is_stream and (rows < _ROWS_SAVED_SINGLY or rows % _ROWS_SAVED_SINGLY == 0):
        with contextlib.suppress(InputError):  # the last save reports it, if the disk is still full
            data.save_part(session.to_json().encode())


def _save(session: "BenchRun", data: "ResultFile | None", plot: "ResultFile | None") -> int:
    """The exit status: 1 if a file could not be written."""
    from coursekit.runtime.benchmark.session import say

    saved = not data or _write(data, session.to_json().encode(), session)
    if plot and not session.sweeps():
        say("there is nothing to plot: every size rounded down to 0 bytes.")
    elif plot:
        import matplotlib

        matplotlib.use("Agg")
        from coursekit.figures import plot_sweeps

        image = io.BytesIO()
        plot_sweeps(session.sweeps()).savefig(image, format=plot.path.suffix[1:].lower())
        saved &= _write(plot, image.getvalue(), session)
    return 0 if saved else 1


def _write(file: "ResultFile", content: bytes, session: "BenchRun") -> bool:
    from coursekit.runtime.benchmark.session import say

    try:
        file.save_last(content, complete=session.complete)
    except InputError as error:
        say(str(error))
        return False
    kept = f" What it held is in {file.earlier}." if file.earlier else ""
    say(f"Saved {file.path}" + ("." if session.complete else ", marked as incomplete.") + kept, start="#")
    return True
