"""A second set of CPU jobs, written without sight of the profiler. The marks are model-labelled.

An address names a public report of a like problem. The code is not that report's.
"""

import collections
import contextlib
import difflib
import functools
import io
import itertools
import math
import os
import random
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from tests.exam.case import healthy, slow
from tests.exam.jobs.parts import allowed_cores, forever, start_thread


def perceptron(*sizes):
    layers = [m for a, b in itertools.pairwise(sizes) for m in (nn.Linear(a, b), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


def image_encoder(width, outputs, channels=3):
    return nn.Sequential(
        nn.Conv2d(channels, width, 4, 4),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 3, 2, 1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(8 * width, outputs),
    )


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = perceptron(width, 3 * width, width)

    def forward(self, x, past=None):
        q, k, v = self.project(self.norms[0](x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        if past is not None:
            if past:
                k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
            past[:] = k, v
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.feed(self.norms[1](x))


class Transformer(nn.Module):
    """Gives its output for the last position only."""

    def __init__(self, width, depth, outputs, words=2000):
        super().__init__()
        self.words, self.head = nn.Embedding(words, width), nn.Linear(width, outputs)
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))

    def forward(self, ids, pasts=None):
        x = self.words(ids)
        for number, layer in enumerate(self.layers):
            x = layer(x, pasts and pasts[number])
        return self.head(x[:, -1])


class Learner:
    def __init__(self, model, criterion=F.cross_entropy):
        self.model, self.criterion, self.steps, self.running_loss = model, criterion, 0, 0.0
        self.optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def fit_batch(self, x, y):
        self.optimizer.zero_grad()
        output = self.model(x)
        loss = self.criterion(output, y)
        loss.backward()
        self.optimizer.step()
        self.steps += 1
        self.running_loss = 0.9 * self.running_loss + 0.1 * loss.item()
        return output.detach()

    def on(self, data):
        def step():
            self.fit_batch(*next(data))

        return step


def examples(size, *shape, classes=10):
    pool = [(torch.randn(size, *shape), torch.randint(classes, (size,))) for _ in range(6)]
    return itertools.cycle(pool)


def stack_arrays(samples):
    """For workers, whose tensors would leave a socket file behind."""
    return [np.stack(column) for column in zip(*samples, strict=True)]


# Input


@slow(where=("joint_targets", "__getitem__"))
def gymnasts(fixed):
    """Each joint's heat map is painted pixel by pixel; take an outer product of two bells.

    https://github.com/microsoft/human-pose-estimation.pytorch/issues/31
    """

    def joint_targets(joints):
        if fixed:
            bells = np.exp(-((np.arange(24) - joints[..., None]) ** 2) / 8).astype(np.float32)
            return bells[:, 1, :, None] * bells[:, 0, None, :]
        maps = np.zeros((len(joints), 24, 24), np.float32)
        for joint, (x, y) in enumerate(joints.tolist()):
            for row in range(24):
                for column in range(24):
                    maps[joint, row, column] = math.exp(-((column - x) ** 2 + (row - y) ** 2) / 8)
        return maps

    class People(Dataset):
        def __len__(self):
            return len(frames)

        def __getitem__(self, index):
            return frames[index], joint_targets(poses[index] + np.random.uniform(-1, 1, 2))

    frames, poses = torch.randn(256, 3, 96, 96), np.random.uniform(2, 22, (256, 14, 2))
    model = nn.Sequential(
        nn.Conv2d(3, 32, 4, 4),
        nn.ReLU(),
        nn.Conv2d(32, 48, 3, 1, 1),
        nn.ReLU(),
        nn.Conv2d(48, 14, 1),
    )
    return Learner(model, F.mse_loss).on(forever(DataLoader(People(), 12, shuffle=True)))


@slow(where=("open_scene", "__getitem__"))
def motorways(fixed):
    """Every track unpickles the whole scene that holds it; load each scene once.

    https://github.com/ZikangZhou/HiVT/issues/33
    """

    class Tracks(Dataset):
        def __init__(self):
            self.files = []
            for _ in range(8):
                scene = {f"car_{number}": torch.randn(50, 4) for number in range(24)}
                torch.save(scene, file := io.BytesIO())
                self.files.append(file.getvalue())
            self.scenes = [self.open_scene(number) for number in range(8)] if fixed else None

        def open_scene(self, number):
            return torch.load(io.BytesIO(self.files[number]))

        def __len__(self):
            return 8 * 24

        def __getitem__(self, index):
            number, car = divmod(index, 24)
            track = (self.scenes[number] if fixed else self.open_scene(number))[f"car_{car}"]
            return track[:30].flatten(), track[30:].flatten()

    learner = Learner(perceptron(120, 1024, 1024, 1024, 80), F.smooth_l1_loss)
    return learner.on(forever(DataLoader(Tracks(), 16, shuffle=True)))


@slow(where=("sinc_bank", "resample"))
def voicemail(fixed):
    """The resampling filters are designed anew for each clip; design them once.

    https://github.com/pytorch/audio/pull/1499
    """

    def sinc_bank(source, target):
        taps = torch.arange(-16, source + 16, dtype=torch.float64) / source
        times = (taps - torch.arange(target)[:, None] / target) * 0.99 * target
        window = torch.cos(times.clamp(-6, 6) * math.pi / 12) ** 2
        return (torch.sinc(times) * window * target / source).float()

    def resample(wave):
        return (F.pad(wave, (16, 16)).unfold(0, 473, 441) @ bank(441, 160).T).flatten()

    def clips():
        while True:
            chosen = torch.randint(len(waves), (24,))
            yield torch.stack([resample(waves[i]) for i in chosen])[:, None], speakers[chosen]

    bank = functools.cache(sinc_bank) if fixed else sinc_bank
    waves, speakers = torch.randn(128, 441 * 25), torch.randint(10, (128,))
    model = nn.Sequential(
        nn.Conv1d(1, 48, 80, 20),
        nn.ReLU(),
        nn.Conv1d(48, 96, 5, 2),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(96, 10),
    )
    return Learner(model).on(clips())


@slow(remedy=r"workers|prefetch|background|overlap|in parallel|concurrent|ahead")
def receipts(fixed):
    """The training process waits for two small files for each sample; let workers read them.

    https://github.com/autonomousvision/transfuser/issues/154
    """

    class Scans(Dataset):
        def __len__(self):
            return 10**5

        def read(self, column, index):
            time.sleep(0.0015)  # a network file system
            return column[index % len(column)]

        def __getitem__(self, index):
            return self.read(pages, index), self.read(kinds, index)

    def step():
        x, y = map(torch.from_numpy, next(data))
        learner.fit_batch(x.float() / 255, y)

    pages, kinds = np.random.randint(256, size=(64, 1, 96, 96), dtype=np.uint8), np.arange(10)
    data = forever(DataLoader(Scans(), 16, num_workers=4 if fixed else 0, collate_fn=stack_arrays))
    learner = Learner(image_encoder(64, 10, channels=1))
    return step


@slow(where=("draw_negatives", "make_batch"))
def bookshop(fixed):
    """Each draw of negatives sums the whole table of popularity again; draw all in one call."""

    def draw_negatives(count):
        if fixed:
            return generator.choice(len(popularity), (count, 20), p=popularity)
        return np.stack([generator.choice(len(popularity), 20, p=popularity) for _ in range(count)])

    def make_batch():
        readers, bought = next(purchases)
        return readers, torch.cat([bought[:, None], torch.from_numpy(draw_negatives(256))], 1)

    def step():
        readers, candidates = make_batch()
        scores = (books(candidates) @ tower(readers)[..., None]).squeeze(2)
        optimizer.zero_grad()
        scores.log_softmax(1)[:, 0].mean().neg().backward()
        optimizer.step()

    generator, popularity = np.random.default_rng(0), 1 / np.arange(1, 16_001)
    popularity /= popularity.sum()
    books, tower = nn.Embedding(16_000, 64, sparse=True), perceptron(128, 768, 768, 64)
    optimizer = torch.optim.SGD([*books.parameters(), *tower.parameters()], 0.01)
    purchases = examples(256, 128, classes=16_000)
    return step


# The loop's own Python, reinforcement learning and generation


@slow(where=("assign_anchors", "overlap", "detection_loss"))
def parking_lots(fixed):
    """Anchors meet boxes one pair at a time; broadcast the overlaps."""

    def overlap(a, b):
        sides = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
        shared = sides.clamp(min=0).prod(-1)
        return shared / (2 * 0.25**2 - shared)  # all boxes have one size

    def assign_anchors(boxes):
        if fixed:
            return (overlap(anchors[:, None], boxes[:, None]) > 0.3).any(2).float()
        matched = torch.zeros(len(boxes), len(anchors))
        for image, own in enumerate(boxes):
            for number, anchor in enumerate(anchors):
                for box in own:
                    if overlap(anchor, box) > 0.3:
                        matched[image, number] = 1
        return matched

    def detection_loss(scores, boxes):
        return F.binary_cross_entropy_with_logits(scores, assign_anchors(boxes))

    def squares(corners):
        return torch.cat([corners, corners + 0.25], -1)

    anchors = squares(torch.cartesian_prod(*[torch.linspace(0, 0.75, 6)] * 2))
    pool = [(torch.randn(8, 3, 128, 128), squares(0.75 * torch.rand(8, 3, 2))) for _ in range(4)]
    return Learner(image_encoder(64, 36), detection_loss).on(itertools.cycle(pool))


@slow(where=("act", "collect"))
def warehouse_robots(fixed):
    """The policy is called for each environment in turn; call it once for all.

    https://github.com/smly/RiichiEnv/pull/89
    """

    class Agent:
        def __init__(self):
            self.policy, self.states = perceptron(32, 256, 256, 6), torch.randn(32, 32)
            self.optimizer = torch.optim.Adam(self.policy.parameters(), 1e-4)
            self.moves = 0.1 * torch.randn(6, 32)

        @torch.no_grad()
        def act(self, state):
            return torch.distributions.Categorical(logits=self.policy(state)).sample()

        def collect(self):
            visited, taken = [], []
            for _ in range(10):
                if fixed:
                    actions = self.act(self.states)
                else:
                    actions = torch.stack([self.act(state) for state in self.states])
                visited.append(self.states)
                taken.append(actions)
                self.states = (self.states + self.moves[actions]).clamp(-2, 2)
            return torch.cat(visited), torch.cat(taken)

        def iterate(self):
            states, actions = self.collect()
            rewards = -(states + self.moves[actions]).norm(dim=1)
            surprise = F.cross_entropy(self.policy(states), actions, reduction="none")
            self.optimizer.zero_grad()
            (surprise * (rewards - rewards.mean())).mean().backward()
            self.optimizer.step()

    return Agent().iterate


@slow(where=("sample", "priorities"))
def traffic_lights(fixed):
    """Every draw walks all stored transitions for their priorities; keep those in an array.

    https://github.com/hill-a/stable-baselines/issues/604
    """
    Transition = collections.namedtuple("Transition", "row action reward error")

    class Memory:
        def __init__(self, size):
            self.states = torch.randn(size + 1, 24)
            self.items = [
                Transition(row, row % 4, random.random(), random.random()) for row in range(size)
            ]
            self.weights = self.priorities()

        def priorities(self):
            return np.array([(abs(item.error) + 0.01) ** 0.6 for item in self.items])

        def sample(self, count):
            edges = (self.weights if fixed else self.priorities()).cumsum()
            chosen = edges.searchsorted(np.random.rand(count) * edges[-1])
            columns = zip(*[self.items[row] for row in chosen], strict=True)
            return [torch.tensor(column) for column in columns]

        def revise(self, rows, errors):
            for row, error in zip(rows.tolist(), errors.tolist(), strict=True):
                self.items[row] = self.items[row]._replace(error=error)
            self.weights[rows] = (errors.abs().numpy() + 0.01) ** 0.6

    def learn():
        rows, actions, rewards, _ = memory.sample(256)
        with torch.no_grad():
            goals = rewards + 0.9 * values(memory.states[rows + 1]).amax(1)
        errors = values(memory.states[rows]).gather(1, actions[:, None])[:, 0] - goals
        optimizer.zero_grad()
        errors.square().mean().backward()
        optimizer.step()
        memory.revise(rows, errors.detach())

    memory, values = Memory(200_000), perceptron(24, 512, 512, 512, 4)
    optimizer = torch.optim.SGD(values.parameters(), 1e-3)
    return learn


@slow(
    remedy=r"\bkv\b|key.{0,12}value|past_key|use_cache|incremental"
    r"|(whole|entire|full|growing) (prefix|sequence|context|prompt)|(new|last|latest)\w* token"
)
def limericks(fixed):
    """Each new token runs the whole text through the model again; keep the keys and values.

    https://github.com/karpathy/minGPT/issues/95
    """

    @torch.inference_mode()
    def generate():
        text = fresh = torch.randint(2000, (1, 64))
        pasts = [[] for _ in model.layers] if fixed else None
        for _ in range(12):
            logits = model(fresh if fixed else text, pasts)
            fresh = torch.multinomial(logits.softmax(1), 1)
            text = torch.cat([text, fresh], 1)
        return text.tolist()

    model = Transformer(192, 3, 2000).eval()
    return generate


@slow(where=("banned_words", "index_trigrams"))
def minutes(fixed):
    """The table of trigrams is rebuilt from the whole text for each token; add the newest only.

    https://github.com/huggingface/transformers/issues/26130
    """

    def index_trigrams(text):
        table = {}
        for first, second, third in zip(text, text[1:], text[2:], strict=False):
            table[first, second] = (*table.get((first, second), ()), third)
        return table

    class Writer:
        def __init__(self):
            self.embed, self.cell = nn.Embedding(4000, 256), nn.GRUCell(256, 768)
            self.head, self.state = nn.Linear(768, 4000), torch.zeros(48, 768)
            self.sources = torch.randint(4000, (48, 2500)).tolist()
            self.begin()

        def begin(self):
            self.texts = [list(source) for source in self.sources]
            self.tables = [{} for _ in self.texts]

        def banned_words(self, row):
            text = self.texts[row]
            if not fixed:
                return index_trigrams(text).get(tuple(text[-2:]), ())
            table, pair = self.tables[row], tuple(text[-3:-1])
            if table:
                table[pair] = (*table.get(pair, ()), text[-1])
            else:
                table.update(index_trigrams(text))
            return table.get(tuple(text[-2:]), ())

        @torch.inference_mode()
        def advance(self):
            last = torch.tensor([text[-1] for text in self.texts])
            self.state = self.cell(self.embed(last), self.state)
            logits = self.head(self.state)
            for row in range(len(logits)):
                if banned := self.banned_words(row):
                    logits[row, list(banned)] = -math.inf
            for text, word in zip(self.texts, logits.argmax(1).tolist(), strict=True):
                text.append(word)
            if len(self.texts[0]) == 3000:
                self.begin()

    return Writer().advance


# Logging, evaluation and saving


@slow(where=("log_pictures", "encode_picture", "on_batch_end"))
def old_postcards(fixed):
    """A sheet of pictures is compressed for the dashboard after every batch; log it rarely.

    https://github.com/pyannote/pyannote-audio/pull/645
    """

    def encode_picture(sheet):
        pixels = (sheet.sigmoid() * 255).byte().permute(1, 2, 0).contiguous()
        return zlib.compress(pixels.numpy().tobytes())

    class Dashboard:
        def __init__(self, every):
            self.every, self.events = every, collections.deque(maxlen=20)

        def log_pictures(self, *columns):
            sheet = torch.cat([torch.cat(list(column), 1) for column in columns], 2)
            self.events.append(encode_picture(sheet))

        def on_batch_end(self, *pictures):
            self.events.append(learner.running_loss)
            if learner.steps % self.every == 0:
                self.log_pictures(*pictures)

    def step():
        clean = next(data)[0]
        worn = clean + 0.3 * grain
        dashboard.on_batch_end(worn, learner.fit_batch(worn, clean), clean)

    model = nn.Sequential(
        nn.Conv2d(3, 48, 4, 4), nn.ReLU(), nn.Conv2d(48, 48, 3, 1, 1), nn.PixelShuffle(4)
    )
    learner, dashboard = Learner(model, F.l1_loss), Dashboard(500 if fixed else 1)
    data, grain = examples(12, 3, 96, 96), torch.randn(12, 3, 96, 96)
    return step


@slow(where=("held_out_error", "training_step"))
def crystals(fixed):
    """The test set is scored in every training step; score it in every hundredth.

    https://github.com/rs-station/careless/pull/77
    """

    class Fit:
        def __init__(self):
            self.learner = Learner(perceptron(48, 384, 384, 384, 1), F.mse_loss)
            self.x, self.y = torch.randn(20_000, 48), torch.randn(20_000, 1)
            self.history = collections.deque(maxlen=1000)

        @torch.no_grad()
        def held_out_error(self):
            predicted = torch.cat([self.learner.model(x) for x in self.x[:3072].split(512)])
            return F.mse_loss(predicted, self.y[:3072]).item()

        def training_step(self):
            rows = torch.randint(3072, len(self.x), (512,))
            self.learner.fit_batch(self.x[rows], self.y[rows])
            if self.learner.steps % (100 if fixed else 1) == 0:
                self.history.append((self.learner.running_loss, self.held_out_error()))

    return Fit().training_step


@slow(where=("save_state", "run_epoch"))
def assays(fixed):
    """Epochs have two batches, and each ends by saving everything; save in every fiftieth.

    https://github.com/deepchem/deepchem/issues/458
    """

    def save_state():
        with tempfile.TemporaryFile() as file:
            torch.save([model.state_dict(), learner.optimizer.state_dict()], file)

    def run_epoch():
        for x, y in itertools.islice(data, 2):
            learner.fit_batch(x, y)
        if next(epochs) % (50 if fixed else 1) == 0:
            save_state()

    fingerprints = nn.EmbeddingBag(24_000, 384).requires_grad_(False)
    model = nn.Sequential(fingerprints, perceptron(384, 512, 512, 12))
    learner, epochs = Learner(model), itertools.count(1)
    data = itertools.cycle(
        [(torch.randint(24_000, (128, 30)), torch.randint(12, (128,))) for _ in range(2)]
    )
    return run_epoch


# Modes, settings and needless arithmetic


@slow(remedy=r"anomal")
def pendulums(fixed):
    """The step is still wrapped in detect_anomaly, from an old hunt for NaNs; unwrap it.

    https://github.com/Xingyu-Lin/mbpo_pytorch/issues/8
    """

    def rollout_error(path):
        state, error = path[:, 0], 0
        for seen in path[:, 1:].unbind(1):
            state = state + 0.05 * dynamics(state)
            error = error + F.mse_loss(state, seen)
        return error

    def step():
        optimizer.zero_grad()
        with contextlib.nullcontext() if fixed else torch.autograd.detect_anomaly():
            rollout_error(next(paths)[0]).backward()
        optimizer.step()

    dynamics, paths = perceptron(8, 192, 192, 8), examples(128, 21, 8)
    optimizer = torch.optim.Adam(dynamics.parameters(), 1e-4)
    return step


@slow(
    remedy=r"detach|no_grad|requires_grad|freez|frozen"
    r"|gradients? .{0,60}(unused|never used|not used|discard|thrown)"
)
def textiles(fixed):
    """The critic's updates also run backward through the generator; detach its samples.

    https://github.com/pytorch/examples/issues/116
    """

    def update_critic():
        fake = generator(torch.randn(64, 64))
        loss = critic(fake.detach() if fixed else fake).mean() - critic(next(real)[0]).mean()
        for_critic.zero_grad()
        loss.backward()
        for_critic.step()
        with torch.no_grad():
            for weight in critic.parameters():
                weight.clamp_(-0.05, 0.05)

    def update_generator():
        for_generator.zero_grad()
        critic(generator(torch.randn(64, 64))).mean().neg().backward()
        for_generator.step()

    def step():
        for _ in range(5):
            update_critic()
        update_generator()

    generator, critic = perceptron(64, 768, 768, 768, 256), perceptron(256, 96, 1)
    for_generator = torch.optim.SGD(generator.parameters(), 1e-4)
    for_critic, real = torch.optim.SGD(critic.parameters(), 1e-4), examples(64, 256)
    return step


@slow(where=("embed_labels", "classify"))
def herbarium(fixed):
    """The same class names are encoded again for every batch of photos; encode them once.

    https://github.com/Imageomics/pybioclip/issues/15
    """

    class ZeroShot:
        def __init__(self):
            self.vision, self.text = image_encoder(64, 64).eval(), Transformer(128, 2, 64).eval()
            self.names = torch.randint(2000, (240, 12))
            self.known = self.embed_labels() if fixed else None

        @torch.inference_mode()
        def embed_labels(self):
            return F.normalize(self.text(self.names))

        @torch.inference_mode()
        def classify(self, photos):
            labels = self.known if fixed else self.embed_labels()
            return (F.normalize(self.vision(photos)) @ labels.T).argmax(1).tolist()

    def step():
        classifier.classify(next(data)[0])

    classifier, data = ZeroShot(), examples(16, 3, 128, 128)
    return step


@slow(where=("propagate",))
def citations(fixed):
    """A graph with few edges is multiplied as a dense matrix; store it sparse."""

    class GraphNetwork(nn.Module):
        def __init__(self, nodes):
            super().__init__()
            links = torch.zeros(nodes, nodes).scatter_(1, torch.randint(nodes, (nodes, 4)), 0.25)
            self.links = links.to_sparse() if fixed else links
            self.first, self.second = nn.Linear(256, 64), nn.Linear(64, 16)

        def propagate(self, x):
            return x + self.links @ x

        def forward(self, x):
            return self.propagate(self.second(F.relu(self.propagate(self.first(x)))))

    whole = torch.randn(2800, 256), torch.randint(16, (2800,))
    return Learner(GraphNetwork(2800)).on(itertools.repeat(whole))


# Threads


@slow(remedy=r"set_num_threads|_NUM_THREADS|oversubscri|(fewer|too many|more) .{0,20}threads")
def toxicity(fixed):
    """Each of two request threads opens a pool of twelve, on two cores; give each one thread.

    https://github.com/pytorch/pytorch/issues/18183
    """

    @torch.inference_mode()
    def answer(ids):
        return model(ids).softmax(1).tolist()

    def serve():
        return list(pool.map(answer, requests))

    os.sched_setaffinity(0, allowed_cores()[:2])
    threads = 1 if fixed else 12
    model, requests = Transformer(128, 4, 2).eval(), torch.randint(2000, (6, 4, 48))
    pool = ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(threads,))
    return serve


@slow(remedy=r"\bGIL\b|interpreter lock|(separate|another|own|worker|child) process|tidy_titles")
def job_adverts(fixed):
    """A thread matches titles in pure Python and holds the GIL; remember those it has matched."""

    def closest(title):
        return difflib.get_close_matches(title, official, 1, 0.3)

    def tidy_titles():
        for arrived in itertools.cycle(feed):
            for title in arrived:
                tidied[title] = match(title)
            time.sleep(0.01)  # the feed's next page

    trades = ["baker", "welder", "analyst", "nurse", "driver", "teacher", "plumber", "clerk"]
    grades = ["junior", "senior", "lead", "trainee", "night", "relief"]
    official = [f"{grade} {trade}" for grade in grades for trade in trades]
    feed, tidied = [[title.title() + " wanted" for title in official[:12]] * 2], {}
    match = functools.cache(closest) if fixed else closest
    start_thread(tidy_titles)
    return Learner(perceptron(256, 768, 768, 10)).on(examples(256, 256))


# Two ranks


@slow(ranks=2, remedy=r"no_sync|(once|only) .{0,40}(accumulat|micro.?batch|optimizer step)")
def insurance_claims(fixed):
    """no_sync covers only backward, so every micro-batch is all-reduced; cover forward too.

    https://github.com/baidu-baige/LoongForge/pull/163
    """

    def micro_step(last):
        def deferred():
            return contextlib.nullcontext() if last else model.no_sync()

        x, y = next(data)
        with deferred() if fixed else contextlib.nullcontext():
            loss = F.cross_entropy(model(x), y) / 6
        with deferred():
            loss.backward()

    def step():
        for number in range(6):
            micro_step(last=number == 5)
        optimizer.step()
        optimizer.zero_grad()

    model, data = DistributedDataParallel(perceptron(512, 1024, 768, 10)), examples(8, 512)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    return step


# Healthy


@healthy()
def dialects():
    """Trains a transformer on two micro-batches a step, with clipping, and reads each loss."""

    def step():
        for ids, y in itertools.islice(data, 2):
            loss = F.cross_entropy(model(ids), y) / 2
            loss.backward()
            losses.append(loss.item())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    model, losses = Transformer(128, 2, 8), collections.deque(maxlen=100)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    data = itertools.cycle(
        [(torch.randint(2000, (12, 48)), torch.randint(8, (12,))) for _ in range(8)]
    )
    return step


@healthy()
def pollen():
    """Trains a CNN on a loader of ready tensors, and counts its hits in every step."""

    def step():
        x, y = next(data)
        x = x.contiguous(memory_format=torch.channels_last)
        hits.append((learner.fit_batch(x, y).argmax(1) == y).sum().item())

    slides = torch.utils.data.TensorDataset(torch.randn(512, 3, 64, 64), torch.randint(10, (512,)))
    model = image_encoder(128, 10).to(memory_format=torch.channels_last)
    learner, hits = Learner(model), collections.deque(maxlen=100)
    data = forever(DataLoader(slides, 32, shuffle=True))
    return step


@healthy()
def card_payments():
    """Scores large batches of rows under inference mode, and keeps the most doubtful."""

    @torch.inference_mode()
    def step():
        risks = model(next(data)[0])[:, 0].sigmoid()
        flagged.extend(risks.topk(8).indices.tolist())

    model, data = perceptron(128, 768, 768, 768, 1).eval(), examples(1024, 128)
    flagged = collections.deque(maxlen=1000)
    return step
