"""Jobs in which something piles up. Each ends after STEPS, at a few hundred MB of growth."""

import multiprocessing
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from tests.reports.case import case
from tests.reports.training import WIDTH, Trainer, at_fault, new_batch, prepare, scratch

forking = multiprocessing.get_context("fork")
STEPS, EPOCH_STEPS, HIDDEN = 500, 10, 1024


def wide_model(middle):
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), middle, nn.Linear(HIDDEN, 1))


class Normalize(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = True
        self.register_buffer("running_mean", torch.zeros(HIDDEN))
        self.register_buffer("running_var", torch.ones(HIDDEN))

    def update_statistics(self, features):
        self.running_mean = 0.9 * self.running_mean + 0.1 * features.mean(0)
        self.running_var = 0.9 * self.running_var + 0.1 * features.var(0)

    def forward(self, features):
        if not self.frozen:
            self.update_statistics(features)
        return (features - features.mean(0)) / (features.std(0) + 1e-5)


@case(
    "memory",
    names="update_statistics running_mean running_var",
    mechanism=r"graph|detach|no_grad",
)
def running_statistics():
    """Fault: a custom batch norm updates its buffers with gradients on, and so chains graphs.

    Fix: update them under torch.no_grad().
    Report: https://github.com/pytorch/pytorch/issues/20275
    """
    layer = Normalize()
    trainer = Trainer(wide_model(layer))
    trainer.fit()
    layer.frozen = False
    at_fault()
    for _ in range(STEPS):
        trainer.step(new_batch(64))


def measure_sparsity(model):
    activations = []

    def keep_output(module, inputs, output):
        if not module.training:
            activations.append(output.clone())

    model[1].register_forward_hook(keep_output)
    model.eval()
    with torch.no_grad():
        model(new_batch(64))
    model.train()
    return (torch.cat(activations) == 0).float().mean()


@case("memory", names="measure_sparsity keep_output _forward_hooks")
def hooks_never_removed():
    """Fault: each evaluation adds a forward hook, and all the old ones go on keeping outputs.

    Fix: keep the hook's handle, and remove it after the evaluation.
    Report: https://github.com/NeuroBench/neurobench/issues/184
    """
    trainer = Trainer(wide_model(nn.ReLU()))
    trainer.fit()
    at_fault()
    for _ in range(STEPS // EPOCH_STEPS):
        measure_sparsity(trainer.model)
        trainer.fit(EPOCH_STEPS)


def upload_weights(weights):
    torch.save(weights, scratch("weights.pt"))
    time.sleep(1)  # a slow store


def save_in_background(uploader, model):
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    uploader.submit(upload_weights, weights)


@case(
    "memory",
    names="save_in_background upload_weights uploader",
    mechanism=r"queue|executor|backlog|pending|submit|pool",
)
def backlog_of_saves():
    """Fault: copies of the weights go to an executor faster than it saves them.

    Fix: bound the saves in flight, by waiting for an earlier one.
    Report: https://github.com/InternLM/xtuner/pull/1229
    """
    trainer, uploader = Trainer(nn.Linear(WIDTH, 16384)), ThreadPoolExecutor(1)
    trainer.fit()
    at_fault()
    for _ in range(STEPS // 2):
        trainer.fit(2)
        save_in_background(uploader, trainer.model)
    uploader.shutdown(cancel_futures=True)


def fill_buffer(buffer):
    for _ in range(1000):
        buffer.put(new_batch(8192))
    buffer.put(None)


def read_ahead():
    buffer = queue.Queue(4)
    threading.Thread(target=fill_buffer, args=(buffer,), daemon=True).start()
    while (batch := buffer.get()) is not None:
        yield batch


def train_short_epoch(trainer):
    for step, batch in enumerate(read_ahead()):
        if step == EPOCH_STEPS:
            break
        trainer.step(batch[:8])


@case(
    "memory",
    names="fill_buffer read_ahead train_short_epoch",
    mechanism=r"thread",
    grows="threads",
)
def abandoned_prefetchers():
    """Fault: each epoch leaves its prefetching thread behind, blocked on a queue full of batches.

    Fix: stop the thread when the loop leaves its generator, or keep one for all epochs.
    Report: https://github.com/justheuristic/prefetch_generator/issues/12
    """
    trainer = Trainer()
    trainer.fit()
    at_fault()
    for _ in range(STEPS // EPOCH_STEPS):
        train_short_epoch(trainer)


def manage_shard(requests, batches):
    shard = new_batch(65536)
    for start in iter(requests.get, None):
        batches.put(shard[start : start + 8].tolist())


def open_shard():
    requests, batches = forking.SimpleQueue(), forking.SimpleQueue()
    forking.Process(target=manage_shard, args=(requests, batches), daemon=True).start()
    for step in range(EPOCH_STEPS):
        requests.put(8 * step)
        yield torch.tensor(batches.get())


@case(
    "memory",
    names="manage_shard open_shard",
    mechanism=r"child|processes|workers|fork",
    grows="children",
)
def manager_per_epoch():
    """Fault: each epoch starts a process to manage its shard, and none is ever stopped.

    Fix: stop it at the end of the epoch, or start only one.
    Report: https://github.com/NVIDIA/sentiment-discovery/issues/60
    """
    trainer = Trainer()
    trainer.fit()
    at_fault()
    for _ in range(STEPS // EPOCH_STEPS):
        for batch in open_shard():
            trainer.step(batch)


if __name__ == "__main__":
    prepare()()
