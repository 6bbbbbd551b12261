"""A second set of CUDA jobs, written without sight of the profiler. The marks are model-labelled.

An address names a public report of a like problem. The code is not that report's.
"""

import collections
import contextlib
import copy
import gc
import itertools
import random
import tempfile
import time
import warnings
import zlib

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.exam.case import healthy, slow
from tests.exam.device.parts import data_parallel, mixed_precision
from tests.exam.jobs.parts import forever


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def mix(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    def forward(self, x):
        q, k, v = self.project(self.norms[0](x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(self.mix(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.up(self.norms[1](x))))


def encoder(inputs=None, outputs=16, width=1024, depth=3, layer=Layer):
    """Takes sequences of vectors of `inputs` numbers, or else of tokens."""
    with torch.device("cuda"):
        stem = nn.Linear(inputs, width) if inputs else nn.Embedding(4096, width)
        return nn.Sequential(stem, *[layer(width) for _ in range(depth)], nn.Linear(width, outputs))


def vectors(*shape):
    return torch.randn(*shape, device="cuda")


def tokens(*shape):
    return torch.randint(4096, shape, device="cuda")


def energy(output):
    return output.float().square().mean()


class Learner:
    def __init__(self, model):
        self.model, self.steps = model, 0
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def fit_batch(self, x, target=None):
        self.optimizer.zero_grad()
        with mixed_precision():
            output = self.model(x)
            loss = energy(output) if target is None else F.mse_loss(output, target)
        loss.backward()
        self.optimizer.step()
        self.steps += 1
        self.output = output.detach()
        return loss.detach()


def upload(array):
    return torch.from_numpy(array).pin_memory().cuda(non_blocking=True)


# Input


@slow(remedy=r"workers|prefetch|background|overlap|in parallel")
def chest_films(fixed):
    """The training process waits for each film and inflates it; give the loader workers.

    https://github.com/MLforHealth/ClinicalDG/issues/2
    """

    class Films(Dataset):
        def __len__(self):
            return 10**5

        def __getitem__(self, _index):
            time.sleep(0.0015)  # the disk
            return np.frombuffer(zlib.decompress(stored), np.uint8).reshape(256, 128)

    def step():
        loss = learner.fit_batch(upload(next(data)) / 255)
        losses.append(loss.item())

    stored = zlib.compress(np.random.randint(32, size=256 * 128, dtype=np.uint8).tobytes())
    data = forever(DataLoader(Films(), 32, num_workers=4 if fixed else 0, collate_fn=np.stack))
    learner, losses = Learner(encoder(128)), collections.deque(maxlen=100)
    return step


@slow(remedy=r"(more|raise|increase|add)\w* .{0,30}workers|num_workers|read_sensor|__getitem__")
def delivery_vans(fixed):
    """Two workers open six small files for each frame; pack a frame into one, or add workers.

    https://github.com/autonomousvision/transfuser/issues/154
    """

    class Frames(Dataset):
        def __len__(self):
            return 10**5

        def read_sensor(self, rows):
            time.sleep(0.002)  # a seek
            return np.ones((rows, 32), np.float32)

        def __getitem__(self, _index):
            if fixed:
                return self.read_sensor(6 * 64)
            return np.concatenate([self.read_sensor(64) for _ in range(6)])

    def step():
        learner.fit_batch(upload(next(data)))

    data = forever(DataLoader(Frames(), 16, num_workers=2, collate_fn=np.stack))
    learner = Learner(encoder(32))
    return step


@slow(remedy=r"persistent|(keep|reus)\w* .{0,30}workers")
def dancers(fixed):
    """Each epoch of five batches starts workers, which read the annotations; keep the workers.

    https://github.com/open-mmlab/mmhuman3d/pull/233
    """

    class Motions(Dataset):
        joints = None

        def __len__(self):
            return 5 * 24

        def __getitem__(self, index):
            if self.joints is None:
                time.sleep(0.15)  # the disk
                self.joints = np.ones((len(self), 256, 72), np.float32)
            return self.joints[index]

    def step():
        learner.fit_batch(upload(next(data)))

    loader = DataLoader(
        Motions(), 24, shuffle=True, num_workers=2, collate_fn=np.stack, persistent_workers=fixed
    )
    data, learner = forever(loader), Learner(encoder(72))
    return step


@slow(where=("observe",))
def platformer(fixed):
    """Screens are scaled to floats in NumPy before their copy; send bytes, and scale them there.

    https://github.com/openai/baselines/issues/736
    """

    def observe():
        if fixed:
            return upload(screens) / 255
        return torch.from_numpy((screens / 255).astype(np.float32)).cuda()

    def step():
        losses.append(learner.fit_batch(observe()).item())

    screens = np.random.randint(256, size=(256, 28, 1008), dtype=np.uint8)
    learner, losses = Learner(encoder(1008, depth=2)), collections.deque(maxlen=100)
    return step


@slow(where=("sample",))
def quadruped(fixed):
    """The replay buffer gives torch.tensor lists of arrays; stack them in NumPy first.

    https://github.com/pfnet/pfrl/issues/189
    """

    class Replay:
        def __init__(self):
            self.items = [
                (np.ones((24, 64), np.float32), np.ones((24, 16), np.float32)) for _ in range(2000)
            ]

        def sample(self, count):
            columns = zip(*random.sample(self.items, count), strict=True)
            if fixed:
                return [upload(np.stack(column)) for column in columns]
            return [torch.tensor(column, device="cuda") for column in columns]

    def update():
        learner.fit_batch(*replay.sample(256))

    warnings.filterwarnings("ignore", "Creating a tensor from a list")
    replay, learner = Replay(), Learner(encoder(64, depth=2))
    return update


# The loop's own Python, reinforcement learning and generation


@slow(where=("discourage_repeats",))
def song_lyrics(fixed):
    """The repetition penalty visits each earlier token of each text; gather and scatter.

    https://github.com/huggingface/transformers/issues/5345
    """

    def discourage_repeats(logits):
        if fixed:
            seen = logits.gather(1, history)
            return logits.scatter_(1, history, torch.where(seen < 0, seen * 1.2, seen / 1.2))
        for row, words in enumerate(texts):
            for word in set(words):
                logits[row, word] *= 1.2 if logits[row, word] < 0 else 1 / 1.2
        return logits

    @torch.inference_mode()
    def next_words():
        return discourage_repeats(model(prompts)[:, -1].float()).argmax(1).tolist()

    texts = torch.randint(4096, (12, 64)).tolist()
    history, prompts = torch.tensor(texts, device="cuda"), tokens(12, 512)
    model = encoder(outputs=4096, depth=6).bfloat16().eval()
    return next_words


@slow(where=("choose_moves", "choose"), remedy=r"batch|at once|vectori[sz]|together|stack")
def board_games(fixed):
    """Self-play asks the network about one table at a time; ask about all in one batch.

    https://github.com/smly/RiichiEnv/pull/89
    """

    def choose(boards):
        return policy(torch.from_numpy(boards).cuda().bfloat16())[:, 0].argmax(1).tolist()

    @torch.inference_mode()
    def choose_moves():
        if fixed:
            return choose(tables)
        return [choose(table[None])[0] for table in tables]

    def play_turn():
        played.extend(choose_moves())
        tables[:] = np.roll(tables, 1, 1)

    tables, played = np.ones((40, 64, 32), np.float32), collections.deque(maxlen=1000)
    policy = encoder(32, 64, width=768, depth=4).bfloat16().eval()
    return play_turn


@slow(where=("relative_positions",))
def court_rulings(fixed):
    """The table of positions is computed on the host in each forward; compute it on the device.

    https://github.com/huggingface/transformers/pull/44782
    """

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = encoder(1024, depth=2)

        def relative_positions(self, x):
            with torch.device("cuda" if fixed else "cpu"):
                offsets = torch.arange(x.shape[1], 0, -1.0).expand(len(x), -1)
                angles = offsets[..., None] / 10_000 ** (torch.arange(512) / 512)
                return torch.cat([angles.sin(), angles.cos()], 2).to(x.device)

        def forward(self, x):
            return self.body(x + self.relative_positions(x))

    def step():
        losses.append(learner.fit_batch(x).item())

    learner, x, losses = Learner(Reader()), vectors(12, 512, 1024), collections.deque(maxlen=100)
    return step


@slow(where=("blend",))
def wallpapers(fixed):
    """The average of the weights lives on the host, and fetches them in each step; move it over.

    https://github.com/lucidrains/ema-pytorch/issues/5
    """

    class Shadow:
        def __init__(self, model, device):
            self.source, self.model = model, copy.deepcopy(model).to(device)

        @torch.no_grad()
        def blend(self):
            for kept, live in zip(self.model.parameters(), self.source.parameters(), strict=True):
                kept.lerp_(live.to(kept.device), 1e-3)

    def step():
        noise = torch.randn_like(latents)
        learner.fit_batch(latents + noise, noise)
        shadow.blend()

    learner, latents = Learner(encoder(16, depth=2)), vectors(32, 256, 16)
    shadow = Shadow(learner.model, "cuda" if fixed else "cpu")
    return step


@slow(where=("release_memory", "on_step_end"))
def word_problems(fixed):
    """A callback collects all garbage and empties the cache in every other step; do so rarely.

    https://github.com/huggingface/peft/pull/2894
    """

    def release_memory():
        gc.collect()
        torch.cuda.empty_cache()

    def on_step_end(loss):
        losses.append(loss.item())
        if learner.steps % (1000 if fixed else 2) == 0:
            release_memory()

    def step():
        on_step_end(learner.fit_batch(ids))

    learner, ids, losses = Learner(encoder()), tokens(16, 512), collections.deque(maxlen=100)
    return step


# Logging, evaluation and saving


@slow(where=("layer_statistics", "report"))
def folding(fixed):
    """Five figures of every weight and gradient are read back in each step; report them rarely.

    https://github.com/SeonghwanSeo/kfold/pull/195
    """

    def layer_statistics(tensor):
        figures = tensor.norm(), tensor.mean(), tensor.std(), tensor.amin(), tensor.amax()
        return [figure.item() for figure in figures]

    @torch.no_grad()
    def report():
        for name, weight in learner.model.named_parameters():
            board[name] = layer_statistics(weight), layer_statistics(weight.grad)

    def step():
        board["loss"] = learner.fit_batch(residues).item()
        if learner.steps % (200 if fixed else 1) == 0:
            report()

    learner, residues, board = Learner(encoder(width=512, depth=8)), tokens(16, 384), {}
    return step


@slow(where=("add",))
def rooftops(fixed):
    """Each batch's confusion matrix is counted in NumPy; count it on the device.

    https://github.com/mapbox/robosat/pull/112
    """

    class Confusion:
        def __init__(self):
            self.counts = torch.zeros(4, device="cuda") if fixed else np.zeros(4)

        def add(self, scores, truth):
            if fixed:
                cells = 2 * truth + (scores > 0)
                self.counts += torch.stack([(cells == cell).sum() for cell in range(4)])
                return
            cells = 2 * truth.cpu().numpy().astype(int) + (scores.float().cpu().numpy() > 0)
            found, counts = np.unique(cells, return_counts=True)
            self.counts[found % 4] += counts

    def step():
        learner.fit_batch(tiles, masks)
        confusion.add(learner.output, masks)

    tiles, masks = vectors(24, 256, 768), torch.zeros(24, 256, 768, device="cuda")
    learner, confusion = Learner(encoder(768, 768)), Confusion()
    return step


@slow(where=("write_snapshot", "end_epoch"))
def solubility(fixed):
    """Weights and optimizer are saved after each epoch of eight batches; save them rarely.

    https://github.com/deepchem/deepchem/issues/458
    """

    class Run(Learner):
        def write_snapshot(self):
            state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            with tempfile.TemporaryFile() as file:
                torch.save(state, file)

        def end_epoch(self, epoch):
            if epoch % (100 if fixed else 1) == 0:
                self.write_snapshot()

        def advance(self):
            self.fit_batch(molecules)
            if self.steps % 8 == 0:
                self.end_epoch(self.steps // 8)

    molecules = tokens(64, 96)
    return Run(encoder(depth=2)).advance


# Modes, settings and needless arithmetic


@slow(remedy=r"tf32|autocast|b?float16|[bf]p?f?16|half|mixed.precision|matmul_precision")
def drug_relations(fixed):
    """A model is served in float32, off the tensor cores; cast it to bfloat16.

    https://github.com/ArneBinder/pytorch-ie/pull/442
    """

    class Pipeline:
        def __init__(self, dtype):
            self.model = encoder(depth=4).to(dtype).eval()

        @torch.inference_mode()
        def __call__(self, ids):
            return self.model(upload(ids))[:, 0].float().softmax(1).cpu().numpy()

    def step():
        pipeline(sentences)

    pipeline = Pipeline(torch.bfloat16 if fixed else torch.float32)
    sentences = np.random.randint(4096, size=(48, 128))
    return step


@slow(remedy=r"anomal")
def statues(fixed):
    """A helper turns anomaly detection on as it builds the networks; leave it off.

    https://github.com/yenchenlin/nerf-pytorch/issues/42
    """

    def build_field():
        torch.autograd.set_detect_anomaly(not fixed)
        layers = [m for _ in range(8) for m in (nn.Linear(256, 256), nn.ReLU())]
        return nn.Sequential(nn.Linear(60, 256), *layers, nn.Linear(256, 4)).cuda()

    def render(points):
        waves = [f(points * 2**octave) for octave in range(10) for f in (torch.sin, torch.cos)]
        with mixed_precision():
            colour, density = field(torch.cat(waves, 2)).float().split([3, 1], 2)
        density = density.relu()
        return (colour.sigmoid() * density * (-density.cumsum(1)).exp()).sum(1)

    def step():
        optimizer.zero_grad()
        for chunk in rays.chunk(2):
            F.mse_loss(render(chunk), pixels).backward()
        optimizer.step()

    field, rays, pixels = build_field(), vectors(2048, 64, 3), vectors(1024, 3)
    optimizer = torch.optim.Adam(field.parameters(), 5e-4, fused=True)
    return step


@slow(where=("word_scores", "first_token"))
def multiple_choice(fixed):
    """All positions of the prompts are scored over the vocabulary; score the last only.

    https://github.com/huggingface/transformers/issues/38977
    """

    def word_scores(hidden):
        return F.linear(hidden[:, -1:] if fixed else hidden, words).float()

    @torch.inference_mode()
    def first_token():
        return word_scores(body(prompts))[:, -1].argmax(1).tolist()

    body, prompts = encoder(outputs=1024, depth=6).bfloat16().eval(), tokens(16, 512)
    words = vectors(128_000, 1024).bfloat16()
    return first_token


@slow(where=("describe_classes", "prepare_batch"))
def open_detector(fixed):
    """A frozen text model encodes the same class names for each batch; look them up.

    https://github.com/ultralytics/ultralytics/issues/20469
    """

    @torch.no_grad()
    def describe_classes(classes):
        return language(names[classes]).mean(1).float()

    def prepare_batch():
        classes = torch.randint(len(names), (16 * 20,), device="cuda")
        return (table[classes] if fixed else describe_classes(classes)).view(16, 20, -1)

    def step():
        learner.fit_batch(torch.cat([patches, prepare_batch()], 1))

    language, names = encoder(outputs=768, depth=6).bfloat16().eval(), tokens(365, 77)
    table = describe_classes(torch.arange(len(names), device="cuda")) if fixed else None
    learner, patches = Learner(encoder(768)), vectors(16, 364, 768)
    return step


@slow(remedy=r"scaled_dot_product|sdpa|flash|fused attention|efficient attention")
def lecture_videos(fixed):
    """Attention over long clips makes its whole matrix of scores; use the fused kernel.

    https://github.com/facebookresearch/multimodal/pull/538
    """

    class Temporal(Layer):
        def mix(self, q, k, v):
            if fixed:
                return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1)
            scores = torch.einsum("bhqd,bhkd->bhqk", q, k) * 64**-0.5
            return torch.einsum("bhqk,bhkd->bhqd", F.dropout(scores.softmax(3), 0.1), v)

    def step():
        losses.append(learner.fit_batch(clips).item())

    learner = Learner(encoder(128, width=512, layer=Temporal))
    clips, losses = vectors(4, 2048, 128), collections.deque(maxlen=100)
    return step


# Two ranks


@slow(
    ranks=2,
    remedy=r"no_sync|(once|only) .{0,40}(accumulat|micro.?batch|optimizer step)",
    env={"SIMCUDA_LINK": "3.5"},
)
def robot_arms(fixed):
    """no_sync is entered after forward, too late to spare a slow link; enter it before.

    https://github.com/baidu-baige/LoongForge/pull/163
    """

    class Engine(Learner):
        def exchange(self, wanted):
            return contextlib.nullcontext() if wanted else self.model.no_sync()

        def accumulate(self, x, last):
            with self.exchange(last or not fixed), mixed_precision():
                loss = energy(self.model(x)) / len(episodes)
            with self.exchange(last):
                loss.backward()

        def update(self):
            for number, x in enumerate(episodes, 1):
                self.accumulate(x, number == len(episodes))
            self.optimizer.step()
            self.optimizer.zero_grad()

    episodes = vectors(4, 16, 256, 64)
    return Engine(data_parallel(encoder(64, depth=2))).update


@slow(ranks=2, rank=0, where=("validate", "after_step"))
def viral_genomes(fixed):
    """Rank 0 validates after every fourth step while rank 1 waits; validate rarely.

    https://github.com/ramanathanlab/genslm/issues/10
    """

    @torch.no_grad()
    def validate():
        with mixed_precision():
            return torch.stack([energy(model(ids)) for ids in held_out]).mean().item()

    def after_step():
        if dist.get_rank() == 0 and learner.steps % (1000 if fixed else 4) == 0:
            scores.append(validate())

    def step():
        learner.fit_batch(codons)
        after_step()

    model, codons, held_out = encoder(), tokens(16, 512), tokens(16, 16, 512)
    learner, scores = Learner(data_parallel(model)), collections.deque(maxlen=100)
    return step


# Healthy


@healthy()
def patents():
    """Reads the loss in every step, but the step is long and its kernels are large.

    https://github.com/openvdb/fvdb-reality-capture/pull/144
    """

    def step():
        losses.append(learner.fit_batch(upload(ids)).item())

    learner, losses = Learner(encoder(width=2048, depth=3)), collections.deque(maxlen=100)
    ids = np.random.randint(4096, size=(16, 512))
    return step


@healthy()
def seismograms():
    """Lasting workers feed two micro-batches a step, and the loss is summed on the device.

    https://github.com/boreshkinai/delta-interpolator/pull/3
    """

    class Traces(Dataset):
        def __len__(self):
            return 10**5

        def __getitem__(self, _index):
            time.sleep(0.001)  # the disk
            return np.ones((512, 24), np.float32)

    def step():
        for traces in itertools.islice(data, 2):
            with mixed_precision():
                loss = energy(learner.model(upload(traces))) / 2
            loss.backward()
            total.add_(loss.detach())
        nn.utils.clip_grad_norm_(learner.model.parameters(), 1.0)
        learner.optimizer.step()
        learner.optimizer.zero_grad()

    loader = DataLoader(Traces(), 24, num_workers=2, collate_fn=np.stack, persistent_workers=True)
    data, learner, total = forever(loader), Learner(encoder(24)), torch.zeros((), device="cuda")
    return step


@healthy()
def reranker():
    """Scores large batches in bfloat16, and reads back the best few of each.

    https://github.com/ArneBinder/pytorch-ie/pull/442
    """

    @torch.inference_mode()
    def step():
        best.append(model(upload(pairs))[:, 0, 0].float().topk(5).indices.tolist())

    model, best = encoder(width=1536, depth=6).bfloat16().eval(), collections.deque(maxlen=100)
    pairs = np.random.randint(4096, size=(96, 256))
    return step
