"""Loops whose iterations are not one plain optimizer step each."""

import threading

import kit
import torch
from torch import nn

from profd import agent


def accumulation():
    model, optimizer = kit.small()
    for _ in kit.loop():
        optimizer.zero_grad()
        for _ in range(4):
            kit.loss_of(model).backward()
        optimizer.step()


def microbatches():
    """As a pipeline does, it runs all forwards before any backward. It starts on command."""
    model, optimizer = kit.small()
    kit.say("ready")
    kit.command(600)
    for _ in kit.loop():
        optimizer.zero_grad()
        for loss in [kit.loss_of(model) for _ in range(8)]:
            loss.backward()
        optimizer.step()


def two_optimizers():
    model, _ = kit.small()
    first, second = (torch.optim.SGD(model[i].parameters(), 0.01) for i in (0, 3))
    for _ in kit.loop():
        kit.loss_of(model).backward()
        first.step()
        second.step()


class Wrapping(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups[0]["params"], {})
        self.inner = inner

    def step(self):
        self.inner.step()


class Subclass(torch.optim.Adam):
    def step(self):
        super().step()


def wrapped():
    model, _ = kit.small()
    optimizer = Wrapping(Subclass(model.parameters()))
    for _ in kit.loop():
        kit.train_step(model, optimizer)


def fresh_optimizer_each_time():
    model, _ = kit.small()
    for _ in kit.loop():
        kit.train_step(model, torch.optim.SGD(model.parameters(), 0.01))


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    kit.join_ranks()
    model = nn.parallel.DistributedDataParallel(kit.small()[0])
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    for _ in kit.together(kit.loop()):
        kit.train_step(model, optimizer)


def skipped():
    model, optimizer = kit.small()
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    for step in kit.loop():
        optimizer.zero_grad()
        scaler.scale(kit.loss_of(model) * (float("inf") if step % 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()


def in_backward():
    model, _ = kit.small()
    optimizers = {p: torch.optim.SGD([p], 0.01) for p in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    for _ in kit.loop():
        kit.loss_of(model).backward()


def forget_optimizers():
    """The process that test jobs are forked from has made one."""
    for kind in torch.optim.Optimizer.__subclasses__():
        vars(kind.step).pop("hooked", None)


def by_hand(style):
    """`style` is how it clears its gradients. "several" has two networks and two microbatches."""
    forget_optimizers()
    models = [torch.nn.Linear(8, 1) for _ in range(1 + (style == "several"))]
    weights = [weight for model in models for weight in model.parameters()]
    for _ in kit.loop(ready_after=40):
        for model in models * len(models):
            loss = torch.nn.functional.mse_loss(model(torch.ones(4, 8)), torch.ones(4, 1))
            torch.autograd.grad(loss, model.bias, retain_graph=True)
            loss.backward()
        for weight in weights:
            weight.data.add_(weight.grad, alpha=-0.01)
            if style == "none":
                weight.grad = None
            else:
                (weight.grad.data if style == "data" else weight.grad).zero_()


def backward_before_the_optimizer():
    forget_optimizers()
    model = torch.nn.Linear(8, 1)
    model(torch.ones(8)).backward()
    optimizer, plain = torch.optim.SGD(model.parameters()), torch.autograd._engine_run_backward
    for _ in kit.loop(is_probed=lambda: any("profd" in n for n in plain.__code__.co_names)):
        optimizer.zero_grad()
        model(torch.ones(8)).backward()
        optimizer.step()


def without_source(program):
    """As in a frozen program. The agent starts only now, so that it has read no source yet."""
    for module in (torch.amp.grad_scaler, torch.autograd.graph):
        module.__loader__.get_source = lambda name: None
    agent.start()
    globals()[program]()


def manual():
    model, optimizer = kit.small()
    for _ in kit.loop():
        kit.train_step(model, optimizer)
        torch.ones(1).cumsum(0)
        agent.step()


def inference():
    model, loss = kit.small()[0].eval(), nn.MSELoss()
    with torch.no_grad():
        for _ in kit.loop():
            loss(model(torch.randn(4, 8)), torch.ones(4, 1))


def inference_by_a_new_model_each_time():
    with torch.no_grad():
        for _ in kit.loop():
            model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
            nn.MSELoss()(model(torch.randn(4, 8)), torch.ones(4, 1))


def inference_on_a_thread():
    worker = threading.Thread(target=inference)
    worker.start()
    worker.join()


def bare_operators():
    for _ in kit.loop():
        torch.randn(8, 8).matmul(torch.randn(8, 8))


def many_threads():
    """Sixteen threads run forwards beside the training."""
    served, over = kit.small()[0].eval(), threading.Event()

    def serve():
        while not over.wait(0.02):
            with torch.no_grad(), agent.scope("serve"):
                served(torch.ones(4, 8))

    for _ in range(16):
        threading.Thread(target=serve).start()
    model, optimizer = kit.small()
    for _ in kit.loop():
        kit.train_step(model, optimizer)
    over.set()


if __name__ == "__main__":
    kit.main(globals())
