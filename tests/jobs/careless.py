"""A job that puts secrets wherever profd looks. The test fills them into a copy of this file."""

import threading
import time

import kit
import torch

from profd import agent

sessions = {"@holder@": []}


def upload():
    password = "@nearby@"
    time.sleep(0.02)
    return {"key": "@quoted@", "password": password}


def train(*_):
    model, optimizer = kit.small()
    threading.Thread(target=time.sleep, args=[999], name="sync @thread@", daemon=True).start()
    for _ in kit.loop():
        upload()
        sessions[next(iter(sessions))].append(torch.ones(100_000))
        with agent.scope("fetch ?token=@scope@", api_key="@metadata@", layer=3):
            kit.train_step(model, optimizer)
        with torch.profiler.record_function('post {"password": "@annotation@"}'):
            pass
    raise ConnectionError("401 for https://hub.example/api?token=@exception@")


if __name__ == "__main__":
    kit.main(globals())
