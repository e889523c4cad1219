"""Checks that need real ranks. test_ranks.py launches this under torchrun."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import common
import train_scratch

CPU = torch.device("cpu")


def check_meter():
    for count in [1, 2, *torch.randint(1, 200, (30,)).tolist()]:
        values = torch.randn(count).double()
        meter = common.Meter()
        for batch in values.split(int(torch.randint(1, 20, ()))):
            if len(mine := common.share(batch)):
                meter.add(len(mine), loss=mine.sum())
        torch.testing.assert_close(meter.means(), {"count": count, "loss": values.mean().item()})


def check_sync_batch_norm():
    whole = nn.BatchNorm2d(4)
    nn.init.normal_(whole.weight)
    nn.init.normal_(whole.bias)
    synced = train_scratch.synchronise_batch_norm(copy.deepcopy(whole), CPU)
    for count in (7, 11, 3):
        x, gradient = (
            (3 * torch.randn(count, 4, 5, 5) + 2).requires_grad_(),
            torch.randn(count, 4, 5, 5),
        )
        mine = common.share(x).detach().requires_grad_()
        expected, found = whole(x), synced(mine)
        torch.testing.assert_close(found, common.share(expected))
        expected.backward(gradient)
        found.backward(common.share(gradient))
        torch.testing.assert_close(mine.grad, common.share(x.grad))
    for ours, theirs in zip(synced.parameters(), whole.parameters(), strict=True):
        dist.all_reduce(ours.grad)
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(synced.state_dict(), whole.state_dict())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    check_meter()
    check_sync_batch_norm()
    print("all checks passed")
    dist.destroy_process_group()
