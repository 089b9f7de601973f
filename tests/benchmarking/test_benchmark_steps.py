"""The benchmark of whole training steps, on networks cut down to a block or two."""

import dataclasses
import math
import re
from xml.etree import ElementTree

import pytest
import torch

from benchmarking.networks import shortened
from benchmarks.case import CHANNELS_LAST
from benchmarks.check import WrongResultError
from benchmarks.limits import Limits
from benchmarks.steps import __main__ as command_line
from benchmarks.steps.limit import least_seconds
from benchmarks.steps.sizes import Tier
from benchmarks.steps.training import NETWORKS, Task, check_first_steps


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("resnet18", 11_689_512),
        ("mobilenetv2", 3_504_872),
        ("efficientnet_b0", 5_288_548),
        ("convnext_t", 28_589_128),
        ("densenet121", 7_978_856),
    ],
)
def test_networks_have_their_published_sizes(name, published):
    with torch.device("meta"):
        model = NETWORKS[name].in_torch(NETWORKS[name].tiers)
    assert sum(math.prod(weight.shape) for weight in model.parameters()) == published


@pytest.mark.parametrize(("name", "published"), [("resnet18", 1.81), ("convnext_t", 4.46)])
def test_the_limit_counts_the_published_multiplications(name, published):
    limits = Limits(cores=1, flops_per_second=2e9, bytes_per_second=math.inf)
    passes = least_seconds(Task(NETWORKS[name], batch=1, size=224), limits) / published
    assert 2.9 < passes < 3


@pytest.mark.parametrize("name", NETWORKS)
def test_a_step_agrees_with_pytorch_and_is_broken_down(name, monkeypatch, capsys):
    monkeypatch.setitem(NETWORKS, name, shortened(name))
    stock = [] if name == "convnext_t" else ["--no-stock"]
    size = "16" if name == "diffusion" else "64"
    options = f"--page-faults --batch 4 --size {size} --rounds 1 --breakdown --slowest 2".split()
    command_line.main([name, *options, *stock, "--libraries", "--markdown"])
    text = capsys.readouterr().out
    row = next(line for line in text.splitlines() if line.startswith(f"| {name}")).split("|")
    assert (row[4].strip() == "-") == bool(stock)
    assert float(row[-2]) < 1e-2
    for part in ("our kernels", "gradops_conv_weight_grad", "XLA element-wise"):
        assert part in text
    assert ("in Equinox takes" in text and "in Keras takes" in text) == (name == "mobilenetv2")


def test_a_mixed_precision_step_agrees_with_autocast_and_is_drawn(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(NETWORKS, "unet", shortened("unet"))
    options = f"--page-faults --batch 2 --size 32 --rounds 1 --chart {tmp_path}/a.svg".split()
    options += ["--breakdown", "--slowest", "30", "--bfloat16", "--no-stock", "--limit"]
    command_line.main(["unet", *options])
    assert "U-Net" in ElementTree.parse(tmp_path / "a.svg").getroot().itertext()
    assert re.search(r"bfloat16 \S+ gradops_conv_forward", capsys.readouterr().out)


def test_a_different_network_is_refused():
    task = Task(shortened("resnet18"), batch=2, size=16)
    right = task.torch_trainer(CHANNELS_LAST)
    task.torch_model[2] = torch.nn.AvgPool2d(3, 2, padding=1)
    with pytest.raises(WrongResultError, match="gradients are off by"):
        check_first_steps("resnet18", [right, task.torch_trainer(CHANNELS_LAST)])
    wider = lambda tiers: NETWORKS["resnet18"].in_torch([Tier(9, 2, 2)])  # noqa: E731
    with pytest.raises(WrongResultError, match="different parameters"):
        Task(dataclasses.replace(shortened("resnet18"), in_torch=wider), batch=2, size=16)
