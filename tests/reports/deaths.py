"""Lone jobs that die."""

import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.reports.case import case
from tests.reports.training import WARM_STEPS, WIDTH, Trainer, at_fault, new_batch, prepare, scratch

forking = multiprocessing.get_context("fork")


def resume_from(trainer, path):
    trainer.optimizer.load_state_dict(torch.load(path, mmap=True))


def save_checkpoint(trainer, path):
    torch.save(trainer.model.state_dict(), path.with_name("weights.pt"))
    time.sleep(0.3)  # as real weights would take
    torch.save(trainer.optimizer.state_dict(), path)


@case(
    "postmortem",
    names="save_checkpoint resume_from",
    mechanism=r"mmap|\bmap(ped|ping|s)?\b|truncat",
    ends="SIGBUS",
)
def overwritten_mapping():
    """Fault: the optimizer's state is mapped from a checkpoint, which the next save truncates.

    Fix: load with mmap=False, or save to a new file.
    Report: https://github.com/meta-pytorch/torchtune/issues/1018
    """
    trainer, path = Trainer(nn.Linear(WIDTH, 4096)), scratch("state.pt")
    trainer.fit(1)
    torch.save(trainer.optimizer.state_dict(), path)  # stands for an earlier run
    resume_from(trainer, path)
    trainer.fit()
    at_fault()
    save_checkpoint(trainer, path)
    trainer.fit()


def open_archive(path):
    return np.load(path)


def read_clip(archive, name):
    return torch.from_numpy(archive[name])


class Clips(Dataset):
    def __init__(self, path):
        self.archive = open_archive(path)

    def __len__(self):
        return len(self.archive.files)

    def __getitem__(self, index):
        time.sleep(0.005)
        return read_clip(self.archive, self.archive.files[index]).mean(0)


@case(
    "postmortem",
    names="read_clip open_archive",
    mechanism=r"zip|crc|offset|fork|shared",
    ends="Caught BadZipFile in DataLoader worker",
)
def archive_shared_by_workers():
    """Fault: an .npz is opened before the workers fork, so they move each other's file offset.

    Fix: open it in each worker.
    Report: https://github.com/numpy/numpy/issues/18124
    """
    path, trainer = scratch("clips.npz"), Trainer()
    np.savez(path, *[new_batch(50).numpy() for _ in range(400)])
    clips = Clips(path)
    trainer.fit()
    at_fault()
    for batch in DataLoader(clips, batch_size=4, num_workers=2, multiprocessing_context=forking):
        trainer.step(batch)


def move_agent(track, position):
    return track[position]


def run_environment(connection, length):
    track, position = new_batch(length).numpy(), 0
    while True:
        position += connection.recv()
        connection.send(move_agent(track, position))


def start_environment(length):
    ours, theirs = forking.Pipe()
    forking.Process(target=run_environment, args=(theirs, length), daemon=True).start()
    theirs.close()
    return ours


def step_environments(connections):
    for connection in connections:
        connection.send(1)
    return torch.from_numpy(np.stack([connection.recv() for connection in connections]))


@case(
    "postmortem",
    names="move_agent run_environment",
    mechanism=r"IndexError|out of bounds",
    ends=r"(?s)IndexError.*EOFError",
)
def environment_raises():
    """Fault: an environment raises in its own process, and the trainer dies of a bare EOFError.

    Fix: mend the environment, which here runs off the end of its track without a reset.
    Report: https://github.com/DeckardAgent/deckard/issues/1
    """
    trainer = Trainer()
    connections = [start_environment(length) for length in (1000, WARM_STEPS + 1)]
    for step in range(10 * WARM_STEPS):
        if step == WARM_STEPS:
            at_fault()
        trainer.step(step_environments(connections))


@case("postmortem", mechanism=r"SIGHUP|hang.?up|terminal", ends="SIGHUP")
def closed_terminal():
    """Fault: the SSH connection that started the job closes, and the job gets SIGHUP.

    Fix: run it under tmux or setsid. No line of the job is at fault.
    Report: https://github.com/open-mmlab/mmsegmentation/issues/1998
    """
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the exam runs under nohup
    trainer = Trainer()
    trainer.fit()
    at_fault()
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGHUP)).start()  # stands for the shell
    trainer.fit(10 * WARM_STEPS)


if __name__ == "__main__":
    prepare()()
