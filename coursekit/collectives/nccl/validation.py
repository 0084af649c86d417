"""How wrong the model is: on the rows that it was fitted to, and on each site while it is left out (chapter 9)."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from coursekit.collectives.nccl.fitted import BAND_SHARES, BANDS, FittedModel, hardware_of
from coursekit.collectives.nccl.fitting import Fitter
from coursekit.collectives.nccl.measurements import Measurements
from coursekit.collectives.nccl.scoring import accuracy, site_quantiles
from coursekit.errors import InputError
from coursekit.quantities import Floats

MAX_SITES = 100
MAX_ROWS = 20_000
_FEWEST_IN_BIN = 10


def refit(data: Measurements, progress: Callable[[str], None] = lambda message: None) -> FittedModel:
    """Fit every row, then fit again without each site in turn, to see what a new site can expect."""
    usable = data.usable
    if any(case.algorithm or case.protocol for case in data.cases):
        raise InputError("the fit is to NCCL's own choices. Leave out the rows that force an algorithm or a protocol.")
    sites = np.unique(data.sites[usable])
    if not 2 <= len(sites) <= MAX_SITES or len(data.cases) > MAX_ROWS:
        raise InputError(
            f"a refit needs time_us from 2 to {MAX_SITES} sites, named in a site column, in at most {MAX_ROWS:,} rows. "
            f"This table has {len(sites)} in {len(data.cases):,}. For a single cluster, use coursekit calibrate."
        )
    fitter = Fitter(data)
    values, left_out = fitter.fit(usable), np.full(len(data.cases), np.nan)
    for number, site in enumerate(sites, 1):
        progress(f"Leaving out site {number} of {len(sites)}")
        held = usable & (data.sites == site)
        left_out[held] = fitter.times(fitter.fit(usable & ~held))[held]

    cases = [case for case, kept in zip(data.cases, usable, strict=True) if kept]
    return FittedModel(
        values=values,
        rows=len(cases),
        sites=len(sites),
        most_nodes=max(case.nodes for case in cases),
        measured=sorted({part for case in cases for part in hardware_of(case.collective, case.system, case.nodes)}),
        accuracy=accuracy(data, data.baselines | {"in_sample": fitter.times(values), "left_out": left_out}),
        ratios={band: _ratios(data, left_out, usable & (data.bands == band)) for band in BANDS},
        binned=_binned(data.times[usable], left_out[usable], data.sites[usable]),
    )


def _binned(measured: Floats, predicted: Floats, sites: NDArray[np.str_]) -> list[list[float]]:
    """Predicted against measured in bins a factor of three wide, which gives away no site's own figures."""
    bins, summary = np.floor(2 * np.log10(measured)), []
    for rows in (bins == number for number in np.unique(bins)):
        if rows.sum() >= _FEWEST_IN_BIN:
            ratios = site_quantiles(predicted[rows] / measured[rows], sites[rows], (0.1, 0.5, 0.9))
            summary.append([float(f"{np.median(measured[rows]) * ratio:.3g}") for ratio in (1, *ratios)])
    return summary


def _ratios(data: Measurements, left_out: Floats, rows: NDArray[np.bool_]) -> list[float]:
    rows = rows if rows.any() else data.usable
    ratios = site_quantiles(data.times[rows] / left_out[rows], data.sites[rows], BAND_SHARES)
    return [round(ratio, 3) for ratio in ratios]
