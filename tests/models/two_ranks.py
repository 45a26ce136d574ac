"""Trains on two CPU processes, which meet through a file: python -m tests.models.two_ranks FILE"""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import perfkernels
from tests.models.support import convert, converted, mlp


def gradients(model, *batches):
    for x in batches:
        (model(x).square().mean() / len(batches)).backward()
    return [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters()]


def check(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh, batches = init_device_mesh("cpu", (2,)), torch.randn(2, 5, 32)

    for options in ({}, {"rotate": True, "weight_gradient": "8-bit"}):
        model = converted(mlp(), **options).train()
        replicated, sharded = DistributedDataParallel(copy.deepcopy(model)), copy.deepcopy(model)
        for part in (sharded[0], sharded):
            fully_shard(part, mesh=mesh)
        expected = gradients(model, *batches)
        for parallel in (replicated, sharded):
            torch.testing.assert_close(gradients(parallel, batches[rank]), expected)
    with pytest.raises(ValueError, match="sharded"):
        perfkernels.prepare_for_eval(sharded)

    late = fully_shard(mlp(), mesh=mesh)
    for _ in range(2):  # a forward leaves the root's parameters whole
        assert "convert before fully_shard" in convert(late).left["0"]
        late(batches[rank])
    split = parallelize_module(mlp(), mesh, {"2": ColwiseParallel()})
    report = convert(split)
    assert report.converted == ["0"] and "tensor-parallel" in report.left["2"]
    split(batches[0]).sum().backward()
    dist.destroy_process_group()


if __name__ == "__main__":
    assert not {"accelerate", "diffusers", "peft", "transformers"} & set(sys.modules), "they are optional"
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes(check, (sys.argv[1],), nprocs=2, start_method="spawn")
