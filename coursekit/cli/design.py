"""`coursekit design`: the switches, cables, power, cost and throughput of a cluster."""

import json
import re
from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated

from coursekit.cli.options import PLOT_FORMATS, option, without_thousands_commas
from coursekit.errors import InputError
from coursekit.saving import draft_of
from coursekit.textfiles import printable, show
from coursekit.units import parse_ratio

if TYPE_CHECKING:
    from coursekit.design import Design, Prices
    from coursekit.training import Step


def design(
    gpus: Annotated[int, option("How many GPUs to join.", metavar="N")],
    system: Annotated[str, option("An id (h100-sxm by default), or a cluster file.", metavar="ID|FILE")] = "h100-sxm",
    switch: Annotated[
        str | None,
        option("An id such as quantum-2, or ports as in 64x400Gb/s. Default: the smallest that fits.", metavar="ID"),
    ] = None,
    oversubscription: Annotated[
        str | None, option("A leaf's links down over its links up, as in 3 or 4:3. Default: 1.", metavar="RATIO")
    ] = None,
    rails: Annotated[
        bool | None, option("A leaf for each rail (the default), or for neighbouring nodes.", "--rails/--no-rails")
    ] = None,
    planes: Annotated[int | None, option("Split each NIC over this many separate trees.", metavar="N")] = None,
    tiers: Annotated[int | None, option("1, 2 or 3. Default: the fewest that fit.", metavar="N")] = None,
    optics: Annotated[str | None, option("pluggable or co-packaged. Default: the switch's.", metavar="KIND")] = None,
    nics_per_node: Annotated[int | None, option("In place of the system's.", metavar="N")] = None,
    nic_bandwidth: Annotated[str | None, option("In place of the system's, as in 200Gb/s.", metavar="RATE")] = None,
    grow_to: Annotated[int | None, option("Size the top tier for this many GPUs.", metavar="N")] = None,
    nodes_per_rack: Annotated[int | None, option("Default: 32 GPUs, or a rack-scale domain.", metavar="N")] = None,
    cable_lengths: Annotated[
        str | None, option("Metres to the leaves, spines and cores, as in 3,30,150.", metavar="LIST")
    ] = None,
    prices: Annotated[
        str | None, option("A CSV of your prices. Those not given are illustrative.", metavar="FILE")
    ] = None,
    price: Annotated[list[str] | None, option("One price, as in switch=25000.", metavar="ITEM=N")] = None,
    watts: Annotated[list[str] | None, option("One part's power, as in switch=900.", metavar="ITEM=N")] = None,
    model: Annotated[
        str | None, option("Predict training this: an id such as llama3-70b, or a config.json.", metavar="ID|FILE")
    ] = None,
    global_batch: Annotated[int | None, option("Its sequences in one step.", metavar="SEQUENCES")] = None,
    seq_len: Annotated[int | None, option("Its tokens in a sequence.", metavar="TOKENS")] = None,
    plot: Annotated[str | None, option("Save a drawing as PNG, SVG or PDF.", metavar="FILE")] = None,
    as_csv: Annotated[bool, option("Print the bill of materials as CSV.", "--csv")] = False,
    as_json: Annotated[bool, option("Print everything as JSON.", "--json")] = False,
) -> None:
    """Count a cluster's switches, cables and optics, and predict its power, cost and throughput."""
    from coursekit.design import Prices, build, read_prices

    if as_csv and (as_json or model):
        raise InputError("--csv prints only the bill of materials, so it goes with neither --json nor --model.")
    if len({each is None for each in (model, global_batch, seq_len)}) > 1:
        raise InputError("to predict a job, give all of --model, --global-batch and --seq-len.")
    if plot is not None and not plot.lower().endswith(PLOT_FORMATS):
        raise InputError("--plot needs a file name that ends in .png, .svg or .pdf.")
    lengths = re.split(r"[,;]", cable_lengths) if cable_lengths else []
    built = build(
        gpus,
        system,
        switch=switch,
        oversubscription=None if oversubscription is None else parse_ratio(oversubscription),
        rails=rails,
        planes=planes,
        tiers=tiers,
        optics=optics,
        nics_per_node=nics_per_node,
        nic_bandwidth=nic_bandwidth,
        grow_to=grow_to,
        nodes_per_rack=nodes_per_rack,
        cable_lengths=[_number(each.strip().removesuffix("m"), "--cable-lengths") for each in lengths],
        prices=reduce(
            or_, [*_figures(price, "price"), *_figures(watts, "watts")], read_prices(prices) if prices else Prices()
        ),
    )
    step = scattered = None
    if model is not None and global_batch is not None and seq_len is not None:
        step = built.step(model, global_batch=global_batch, seq_len=seq_len)
        if built.oversubscription > 1:
            scattered = built.step(model, global_batch=global_batch, seq_len=seq_len, placement="scattered")
    if plot is not None:
        _save(built, plot)
    if as_json:
        job = None
        if step:
            rates = {"tokens_per_s": step.throughput, "scattered_tokens_per_s": (scattered or step).throughput}
            job = {"model": step.job.model.name, **rates, **step.to_dict()}
        print(json.dumps(built.to_dict() | {"job": job}, indent=2))
    else:
        show(built.to_csv().rstrip("\n") if as_csv else f"{built}{_job_text(step, scattered) if step else ''}")


def _job_text(step: "Step", scattered: "Step | None") -> str:
    job = step.job
    heading = f"{printable(job.model.name)}, {job.global_batch:,} sequences of {job.seq_len:,} tokens"
    text = f"\n\n{heading}: {step.throughput:,.0f} tokens/s (model)"
    if scattered:
        text += (
            f"\nThat is with its nodes in order, leaf by leaf. Scattered, and planned for that,\n"
            f"it gets {scattered.throughput:,.0f} tokens/s ({scattered.throughput / step.throughput - 1:+.0%})."
        )
    return f"{text}\n{step}"


def _save(built: "Design", path: str) -> None:
    from coursekit.figures.designs import draw_design

    with draft_of(path) as draft:
        draw_design(built).savefig(draft)


def _figures(pairs: list[str] | None, kind: str) -> Iterator["Prices"]:
    from coursekit.design import Prices, amounts

    for pair in pairs or []:
        item, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"write --{kind} as item=number, as in switch=900, not {pair[:40]!r}.")
        try:
            amount, currency = amounts.amount(value.strip(), kind, amounts.Unit(), "." * (kind == "watts"))
        except InputError as error:
            raise InputError(f"the {kind} of {item.strip()[:40]}: {error}") from None
        figure = {item.strip(): amount}
        yield Prices(figure, currency=currency) if kind == "price" else Prices(watts=figure)


def _number(text: str, flag: str) -> float:
    try:
        return float(without_thousands_commas(text))
    except ValueError:
        raise InputError(f"{flag} needs a number, not {text[:40]!r}.") from None
