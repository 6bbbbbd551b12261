"""Lone jobs that hang."""

import http.client
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time

import torch
from torch.utils.data import DataLoader, Dataset

from tests.reports.case import case
from tests.reports.training import (
    LIFE_S,
    WARM_STEPS,
    WIDTH,
    Trainer,
    at_fault,
    new_batch,
    prepare,
    scratch,
)

forking = multiprocessing.get_context("fork")
FRAME_BYTES = 3 * 192 * 192


def open_encoder():
    # It stands for ffmpeg, which takes some frames quietly and then has much to warn of.
    script = (
        f"head -c {WARM_STEPS * FRAME_BYTES} >/dev/null;"
        "printf 'deprecated pixel format%0100000d' 0 >&2; cat >/dev/null"
    )
    return subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stderr=subprocess.PIPE)


def write_frame(encoder):
    encoder.stdin.write(torch.zeros(FRAME_BYTES, dtype=torch.uint8).numpy().tobytes())
    encoder.stdin.flush()


@case("stacks", names="write_frame open_encoder", mechanism=r"stderr|standard error|pipe")
def unread_stderr():
    """Fault: nobody reads a video encoder's stderr. Once that is full, it takes no more frames.

    Fix: send its stderr to a file, or drain it on a thread.
    Report: https://github.com/dgrauet/ltx-2-mlx/issues/92
    """
    trainer, encoder = Trainer(), open_encoder()
    for step in range(10 * WARM_STEPS):
        trainer.step(new_batch())
        if step == WARM_STEPS:
            at_fault()
        write_frame(encoder)


def score_holdout(model, holdout):
    with torch.no_grad():
        model((holdout - 0.5) * 2).mean()


def evaluate_in_child(model, holdout):
    child = forking.Process(target=score_holdout, args=(model, holdout))
    child.start()
    child.join()


@case("stacks", names="score_holdout evaluate_in_child", mechanism=r"openmp|\b(lib)?g?omp|fork")
def openmp_after_fork():
    """Fault: a child is forked after OpenMP has started, and waits for threads that it lacks.

    Fix: spawn the child, or call torch.set_num_threads(1) in it.
    Report: https://github.com/pytorch/pytorch/issues/41197
    """
    torch.set_num_threads(2)
    holdout = new_batch(16384).clamp(0, 1)
    trainer = Trainer()
    trainer.fit()
    at_fault()
    evaluate_in_child(trainer.model, holdout)
    trainer.fit()


def build_nms(extensions, folder):
    source = "int nms() { return 0; }"
    return extensions.load_inline("nms", source, functions=["nms"], build_directory=str(folder))


@case("stacks", names="build_nms", mechanism=r"\block|baton")
def stale_build_lock():
    """Fault: a killed run left an extension's lock file, and the first evaluation waits for it.

    Fix: delete the file `lock` in the build folder.
    Report: https://github.com/pytorch/pytorch/issues/189245
    """
    from torch.utils import cpp_extension  # slow, so the other jobs go without

    folder = scratch("extensions")
    folder.mkdir()
    (folder / "lock").touch()
    trainer = Trainer()
    trainer.fit()
    at_fault()
    build_nms(cpp_extension, folder)
    trainer.fit()


def predict_shard(model, results):
    with torch.no_grad():
        results.put(model(new_batch(20000)).flatten().tolist())


def collect_predictions(model):
    results = forking.Queue()
    children = [forking.Process(target=predict_shard, args=(model, results)) for _ in range(2)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return [results.get() for _ in children]


@case("stacks", names="collect_predictions", mechanism=r"queue|pipe|feeder")
def join_before_get():
    """Fault: children are joined before their results are read, which they cannot flush.

    Fix: empty the queue first, and then join.
    Report: https://github.com/pytorch/translate/pull/285
    """
    trainer = Trainer()
    trainer.fit()
    at_fault()
    collect_predictions(trainer.model)
    trainer.fit()


def match_boxes(image):
    time.sleep(0.1)
    if image == 3:
        at_fault()
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)  # stands for the OOM killer
    return image / 10


def compute_metrics():
    with forking.Pool(2) as pool:
        return sum(pool.map(match_boxes, range(6), chunksize=1))


@case(
    "stacks",
    names="compute_metrics match_boxes",
    mechanism=r"\b(died|dead|death|killed|sigkill|exited|lost|gone|replaced)\b",
)
def killed_pool_worker():
    """Fault: a Pool's worker is killed in a task. It is replaced, but the task never returns.

    Fix: use ProcessPoolExecutor, which raises, and give the task less to hold.
    Report: https://github.com/dssg/triage/issues/501
    """
    trainer = Trainer()
    trainer.fit()
    compute_metrics()
    trainer.fit()


def report_losses(results, count):
    for _ in range(count):
        results.get()
        results.task_done()


def run_round(trainer, results, samples, batch_size=8):
    count = samples // batch_size
    threading.Thread(target=report_losses, args=(results, count), daemon=True).start()
    for batch in new_batch(samples).split(batch_size):
        results.put(trainer.step(batch))


def finish_round(results):
    results.join()


@case("stacks", names="finish_round report_losses run_round", mechanism=r"queue|task_done")
def leftover_result():
    """Fault: a short last batch adds a result that nobody takes, so Queue.join() never returns.

    Fix: consume every result, or drain the queue before the next round.
    Report: https://github.com/OpenPipe/ART/pull/429
    """
    trainer, results = Trainer(), queue.Queue()
    for samples in (80, 80, 84, 80):
        run_round(trainer, results, samples)
        if samples % 8:
            at_fault()
        finish_round(results)


STALLED_SAMPLE = 4 * WARM_STEPS
STORE = f"""
import signal, socket
signal.alarm({LIFE_S})
server, stalled = socket.create_server(("127.0.0.1", 0)), []
print(server.getsockname()[1], flush=True)
while True:
    client, _ = server.accept()
    if b" /{STALLED_SAMPLE} " in client.recv(4096):
        stalled.append(client)
    else:
        client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + bytes(range({WIDTH})))
        client.close()
"""


def fetch_sample(port, index):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET", f"/{index}")
    return connection.getresponse().read()


class RemoteSamples(Dataset):
    def __init__(self, port):
        self.port = port

    def __len__(self):
        return 10 * STALLED_SAMPLE

    def __getitem__(self, index):
        if index == STALLED_SAMPLE:
            at_fault()
        return torch.tensor(list(fetch_sample(self.port, index))) / 255


@case("stacks", names="fetch_sample")
def request_without_timeout():
    """Fault: a store never answers one request of a loader's worker, which set no timeout.

    Fix: give the request a timeout, and retry.
    Report: https://github.com/macrocosm-os/pretraining/pull/226
    """
    store = subprocess.Popen([sys.executable, "-I", "-S", "-c", STORE], stdout=subprocess.PIPE)
    samples, trainer = RemoteSamples(int(store.stdout.readline())), Trainer()
    for batch in DataLoader(samples, batch_size=4, num_workers=2, multiprocessing_context=forking):
        trainer.step(batch)


def serve_batches(requests, batches):
    for size in iter(requests.get, None):
        batches.put(new_batch(size).numpy())


def train_with_server(trainer):
    requests, batches = forking.SimpleQueue(), forking.SimpleQueue()
    forking.Process(target=serve_batches, args=(requests, batches)).start()
    for _ in range(WARM_STEPS):
        requests.put(8)
        trainer.step(torch.from_numpy(batches.get()))
    at_fault()
    torch.save(trainer.model.state_dict(), scratch("no-such-folder") / "model.pt")
    requests.put(None)


@case("stacks", names="serve_batches train_with_server", mechanism=r"exit|shut|daemon")
def child_outlives_error():
    """Fault: an error skips the stop of a child that is no daemon, and Python joins it at exit.

    Fix: stop the child in a `finally`, or make it a daemon.
    Report: https://github.com/rwth-i6/returnn/issues/1500
    """
    train_with_server(Trainer())


if __name__ == "__main__":
    prepare()()
