"""Jobs of several ranks that hang or die."""

import io
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.reports.case import case
from tests.reports.training import (
    WARM_STEPS,
    WIDTH,
    Trainer,
    at_fault,
    end_step,
    join_ranks,
    new_batch,
    new_model,
    prepare,
    scratch,
)


def validate(model):
    model.eval()
    with torch.no_grad():
        loss = model(new_batch()).square().mean()
    model.train()
    return loss


@case("stacks", names="validate", mechanism=r"broadcast|buffers", ranks=3, rank=0)
def lone_validation():
    """Fault: rank 0 alone validates through DDP, whose forward broadcasts BatchNorm's buffers.

    Fix: validate with model.module.
    Report: https://github.com/pytorch/pytorch/issues/54059
    """
    rank = join_ranks()
    trainer = Trainer(DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(WIDTH), new_model())))
    for _ in range(2):
        trainer.fit()
        if rank == 0:
            at_fault()
            validate(trainer.model)
        dist.barrier()


def train_epoch(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        if not loss.isfinite():
            continue
        loss.backward()
        optimizer.step()
        end_step()


@case(
    "stacks",
    names="train_epoch",
    mechanism=r"skip|behind|fewer|backward|all.?reduce",
    ranks=3,
    rank=2,
)
def skipped_backward():
    """Fault: one rank skips the backward pass of a NaN loss, and is then an all_reduce short.

    Fix: reduce the decision, so that all ranks skip the batch or none does.
    Report: https://github.com/NVIDIA-NeMo/Automodel/pull/2468
    """
    rank = join_ranks()
    trainer = Trainer(DistributedDataParallel(new_model()))
    for epoch in range(3):
        batches = [new_batch() for _ in range(WARM_STEPS // 2 + 1)]
        corrupt = (rank, epoch) == (2, 1)
        if corrupt:
            batches[7][0, 0] = torch.nan
        train_epoch(trainer.model, trainer.optimizer, batches)
        if corrupt:
            at_fault()
        dist.barrier()


def save_best(model, path):
    data = io.BytesIO()
    torch.save(model.state_dict(), data)
    data.seek(0)
    with path.open("wb", buffering=0) as file:
        while chunk := data.read(512):  # a slow network disk
            file.write(chunk)
            time.sleep(0.4)


def reload_best(model, path):
    while not path.exists() or not path.stat().st_size:
        time.sleep(0.05)
    model.load_state_dict(torch.load(path))


@case(
    "postmortem",
    names="reload_best save_best",
    mechanism=r"zip|central directory|corrupt|truncat|writing",
    ranks=2,
    rank=1,
    ends="PytorchStreamReader failed",
)
def half_written_checkpoint():
    """Fault: rank 1 loads the checkpoint while rank 0 is still writing it.

    Fix: put a barrier between the save and the load.
    Report: https://github.com/MLI-lab/DeepDeWedge/pull/41
    """
    rank, path = join_ranks(), scratch("best.pt")
    trainer = Trainer(DistributedDataParallel(new_model()))
    trainer.fit()
    at_fault()
    if rank == 0:
        save_best(trainer.model.module, path)
    reload_best(trainer.model.module, path)
    trainer.fit()


if __name__ == "__main__":
    prepare()()
