"""Schedules on real ranks give what torch's own collectives give."""

import numpy as np
import pytest

from coursekit import collectives, runtime


def compare_with_torch(rank, seed):
    import torch
    import torch.distributed as dist

    ranks, device, generator = dist.get_world_size(), runtime.device(), np.random.default_rng(seed)

    def data(sender, rows):
        values = np.random.default_rng([seed, sender, rows]).integers(-99, 99, (rows, 2))
        return torch.tensor(values, dtype=torch.float32, device=device)

    def by_torch(collective, tensor, counts, root):
        result = tensor.clone()
        if collective in ("all_reduce", "reduce_scatter"):
            dist.all_reduce(result)
            return result if counts is None else result.split(counts.tolist())[rank]
        if collective in ("broadcast", "reduce"):
            getattr(dist, collective)(result, root)
            return result if collective == "broadcast" or rank == root else tensor
        if collective == "all_gather":
            tensor, counts = tensor.repeat(ranks, 1), np.tile(counts[:, None], ranks)
        result = tensor.new_empty(int(counts[:, rank].sum()), 2)
        dist.all_to_all_single(result, tensor, counts[:, rank].tolist(), counts[rank].tolist())
        return result

    different, compared = [], 0
    for algorithm, applies in collectives.ALGORITHMS.items():
        first = 2 - ranks % 2
        options = {"hierarchical": {"domain_size": 2}, "torus": {"shape": (first, ranks // first)}}.get(algorithm, {})
        for collective in applies:
            root = int(generator.integers(ranks))
            made = collectives.schedule(collective, algorithm, ranks, root=root, pieces=2, **options)
            shape = {"all_gather": ranks, "reduce_scatter": ranks, "alltoall": (ranks, ranks)}.get(collective)
            for ragged in (False, True):
                counts = None
                rows = int(generator.integers(1, 30)) if ragged else 4 * ranks
                if shape:
                    counts = generator.integers(0, 6, shape) if ragged else np.full(shape, 4)
                    rows = int(counts.sum() if collective == "reduce_scatter" else counts[rank].sum())
                tensor = data(rank, rows)
                ours = runtime.run_schedule(made, tensor, counts=counts if ragged else None)
                compared += 1
                if not (ours.equal(by_torch(collective, tensor, counts, root)) and tensor.equal(data(rank, rows))):
                    different.append((collective, algorithm, ragged))
    return compared, different


@pytest.mark.parametrize("ranks", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 4, 5, 8))])
def test_results_equal_torchs(ranks):
    machine = runtime.machine()
    ranks = min(ranks, machine.pick(cpu=ranks, gpu=machine.ranks))
    cases = 2 * sum(map(len, collectives.ALGORITHMS.values()))
    assert runtime.run(compare_with_torch, ranks, ranks=ranks, timeout=240) == [(cases, [])] * ranks


def test_a_schedule_for_other_ranks_is_refused():
    def step(rank):
        import torch

        runtime.run_schedule(collectives.schedule("all_reduce", "ring", 7), torch.ones(7, device=runtime.device()))

    with pytest.raises(runtime.RankError, match="for 7 ranks"):
        runtime.run(step, ranks=2)


def test_misuse_outside_a_rank_is_explained():
    import torch

    ring = collectives.schedule("all_reduce", "ring", 2)
    with pytest.raises(ValueError, match="inside a rank"):
        runtime.run_schedule(ring, torch.ones(2))
    with pytest.raises(ValueError, match="a schedule and then a tensor"):
        runtime.run_schedule(torch.ones(2), ring)
