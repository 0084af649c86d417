"""What labs 8 to 14 say of real GPUs agrees with the models, and their instruments hold on any machine."""

from functools import partial
from itertools import permutations
from unittest.mock import Mock

import pytest
import torch
from lab_answers import LABS, code_cells, solution

from coursekit import collectives, diagnosis, exercises, fabric, runtime, specs
from coursekit.diagnosis.hardware import inferred_hardware
from coursekit.errors import InputError
from coursekit.exercises.transformer import Shape, Transformer
from coursekit.units import GiB, KiB, MiB

SWITCH, MESH, PCIE = (build(8, bandwidth=1) for build in (fabric.switched_node, fabric.mesh_node, fabric.pcie_node))
FAST_NODES = [("h100-sxm", 8), ("mi300x", 8)]
PCIE_NODES = [("l40s-pcie", 2), ("l40s-pcie", 4), ("l40s-pcie", 8)]


def cell_with(words, lab):
    (source,) = [cell["source"] for cell in code_cells(LABS / f"{lab}.ipynb") if words in cell["source"]]
    return source


def seconds(node, flows, size=1):
    return fabric.simulate(node, *zip(*flows, strict=True), size).time


def even_exchange(node):
    return seconds(node, permutations(range(node.endpoints), 2), 1 / node.endpoints)


def crowd(senders):
    return [(sender, 0) for sender in range(1, senders + 1)]


def all_reduce(size, system, gpus):
    return collectives.predict("all_reduce", size, system, gpus_per_node=gpus)


@pytest.mark.parametrize(("node", "total"), [(SWITCH, 1), (PCIE, 1), (MESH, 7)])
def test_lab_8_a_crowds_total_rises_only_in_a_mesh(node, total):
    assert 7 / seconds(node, crowd(7)) == pytest.approx(total / seconds(node, crowd(1)))


@pytest.mark.parametrize(("node", "cost"), [(SWITCH, 1), (PCIE, 1), (MESH, 7)])
def test_lab_8_taking_turns_is_dear_only_in_a_mesh(node, cost):
    steps = [[(rank, (rank + step) % 8) for rank in range(8)] for step in range(1, 8)]
    assert sum(seconds(node, step, 1 / 8) for step in steps) == pytest.approx(cost * even_exchange(node))


def test_lab_9_nvls_pays_only_on_more_than_four_gpus_of_a_recent_nvswitch():
    def gain(gpus):
        ring = collectives.predict("all_reduce", GiB, "h100-sxm", gpus_per_node=gpus, algorithm="ring")
        return ring.time / all_reduce(GiB, "h100-sxm", gpus).time

    assert gain(4) < 1.05 and gain(8) > 1.2
    for system in ("a100-sxm", "mi300x", "l40s-pcie"):
        with pytest.raises(InputError, match="cannot run"):
            collectives.predict("all_reduce", GiB, system, algorithm="nvls")


def test_lab_9_goes_on_without_a_setting_that_the_machine_refuses(monkeypatch, capsys):
    def sweep(*_, env, **__):
        if env.get("NCCL_ALGO") == "allreduce:NVLS":
            raise runtime.MachineError("no algorithm is available")
        return Mock()

    monkeypatch.setattr(runtime, "sweep", sweep)
    names = {"runtime": runtime, "partial": partial, "machine": Mock(), "show": Mock(), "three_sizes": [], "turns": 1}
    exec(cell_with("NCCL_NVLS_ENABLE", "09-race-the-algorithms"), names)
    assert set(names["settings"]) - set(names["rows"]) == {"NVLS only"}
    assert "no algorithm is available" in capsys.readouterr().out


def test_lab_10_skew_costs_the_imbalance_except_on_shared_pcie_links():
    def slowdown(node):
        return seconds(node, crowd(node.endpoints - 1)) / even_exchange(node)

    assert [slowdown(SWITCH), slowdown(MESH)] == pytest.approx([8, 8])
    assert slowdown(fabric.pcie_node(2, bandwidth=1)) == pytest.approx(2)
    assert slowdown(fabric.pcie_node(4, bandwidth=1)) < 4 and slowdown(PCIE) < 8


def test_lab_10_a_decode_batch_is_a_small_message_only_on_fast_links():
    def growth(node):
        return all_reduce(MiB, *node).time / all_reduce(16 * KiB, *node).time

    assert max(map(growth, FAST_NODES)) < 2
    assert min(map(growth, [*PCIE_NODES, ("mi300x", 2)])) > 4
    assert all_reduce(MiB, "mi300x", 4).time < all_reduce(MiB, "mi300x", 2).time


def test_labs_11_and_12_have_many_times_the_traffic_over_pcie():
    with torch.device("meta"):
        layer = sum(weight.nbytes for weight in Transformer(Shape(layers=1, hidden=768)).layers[0].parameters())
    activations, sums_in_a_step = 24 * 256 * 768 * 4, 4 * 6
    for size in (layer, activations):
        fast, slow = ([all_reduce(size, *node).time for node in nodes] for nodes in (FAST_NODES, PCIE_NODES))
        assert min(slow) > 5 * max(fast)
    assert all(sums_in_a_step * all_reduce(activations, *node).time < 5e-3 for node in FAST_NODES)


def test_lab_13_the_model_knows_boards_by_name_and_few_cards():
    assert all(inferred_hardware([name], None) for name in ["NVIDIA H100 80GB HBM3", "AMD Instinct MI300X"])
    cards = ["Tesla T4", "NVIDIA GeForce RTX 4090", "NVIDIA A100 80GB PCIe"]
    assert not any(inferred_hardware([name], None) for name in cards)


def test_the_checklist_expects_a_third_to_two_thirds_of_a_pcie_slot():
    for system, gpus in PCIE_NODES:
        assert 1 / 3 < all_reduce(8 * GiB, system, gpus).busbw / specs.system(system).scale_up_bandwidth < 2 / 3


@pytest.mark.parametrize(("node", "passes"), [(SWITCH, True), (MESH, True), (PCIE, False)])
def test_lab_14_accepts_a_switch_and_a_mesh_and_rejects_a_pcie_server(node, passes):
    trials = solution("14.5")([[0, 1, 2, 3], [4, 5, 6, 7]]).values()
    assert all(0.85 * seconds(node, flows) < seconds(node, [(0, 1)]) for flows in trials) == passes


@pytest.mark.parametrize("ranks", [32, 64])
@pytest.mark.parametrize("exercise", ["13.3", "14.4"])
def test_a_check_of_the_values_accepts_healthy_sums_on_many_ranks(exercise, ranks, monkeypatch):
    def all_reduce(tensor):
        """Rank 0's values, and then the others', added one at a time in the tensor's own type."""
        first = tensor.clone()
        for rank in range(1, ranks):
            tensor += first * (rank + 1)

    for name, value in [("get_rank", 0), ("get_world_size", ranks), ("all_reduce", None)]:
        monkeypatch.setattr(torch.distributed, name, Mock(return_value=value))
    assert solution(exercise)(all_reduce, 100_000)


@pytest.mark.parametrize("seed", range(8))
def test_no_seed_passes_a_finder_that_skips_the_odd_nics(seed):
    finder = solution("13.5", {"[(0, 2), (1, 3), (4, 6), (5, 7)]": "[(0, 2), (4, 6)]"})
    assert exercises.lab(13, seed=seed).judge("13.5", finder).status == "wrong"


@pytest.mark.parametrize("pairs", [[], None, (0, 1), [(0, 0)], [(0, 8)], [(-1, 2)], [(0.5, 2)], ["01"], [(0, 1, 2)]])
def test_the_labs_own_measure_refuses_bad_pairs(pairs):
    names = {"meter": exercises.lab(13).given("13.5")["measure"], "lab": Mock(solved=lambda _: False)}
    exec(cell_with("def measure(", "13-find-the-fault"), names)
    with pytest.raises(InputError, match="pairs of different GPUs"):
        names["measure"](pairs)


def test_each_mystery_has_an_answer_that_the_notebook_does_not_show():
    evidence = {tuple(diagnosis.mystery(seed)) for seed in range(8)}
    rules = [{finding.rule for finding in diagnosis.diagnose(*each).faults} for each in evidence]
    assert len(rules) == 3 and all(rules)
    source = (LABS / "source/13-find-the-fault.md").read_text(encoding="utf-8")
    assert not any(rule in source for found in rules for rule in found)
