"""A snapshot that is taken long after a failure must say what one at the failure would have."""

import random

import pytest

from profd.agent._process.pytorch.snapshots import condense

MB = 1 << 20
PAGE = 20 * MB
POOLS = [(0, 0), (0, 0), (1, 0)]


class Allocator:
    """One device, by the rules of torch's. Segments are lists of blocks, as in a snapshot."""

    def __init__(self, rng, device, is_expandable):
        self.rng, self.device, self.is_expandable = rng, device, is_expandable
        self.trace, self.blocks = [], {}
        self.pages = {}
        """The size and pool of each segment, or each mapped page, by address."""

    def note(self, action, address, size, line=99, pool=(0, 0)):
        frames = [{"name": "f", "filename": "train.py", "line": line}]
        entry = {"action": action, "addr": address, "size": size, "frames": frames}
        self.trace.append({**entry, "pool_id": pool})
        return frames

    def segments(self):
        runs = []
        for address, (size, pool) in sorted(self.pages.items()):
            if self.is_expandable and runs and runs[-1][1] == address:
                runs[-1][1] += size
            else:
                runs.append([address, address + size, pool])
        for start, end, pool in runs:
            blocks, reached = [], start
            for address in sorted(at for at in self.blocks if start <= at < end):
                blocks += [{"size": address - reached, "state": "inactive"}, self.blocks[address]]
                reached = address + blocks[-1]["size"]
            blocks.append({"size": end - reached, "state": "inactive"})
            yield {
                "device": self.device,
                "address": start,
                "total_size": end - start,
                "segment_pool_id": pool,
                "is_expandable": self.is_expandable,
                "blocks": [dict(block) for block in blocks if block["size"]],
            }

    def allocate(self):
        size, pool = self.rng.choice([2, 4, 10, 18]) * MB, self.rng.choice(POOLS)
        for segment in self.segments():
            address = segment["address"]
            for block in segment["blocks"]:
                is_free = block["state"] == "inactive" and segment["segment_pool_id"] == pool
                if is_free and block["size"] >= size:
                    asked = size - self.rng.randrange(512)
                    frames = self.note("alloc", address, asked, self.rng.randrange(5))
                    state = {"state": "active_allocated", "requested_size": asked}
                    self.blocks[address] = {"size": size, "frames": frames, **state}
                    return
                address += block["size"]
        address = next(at for at in range(pool[0] << 40, 2 << 40, PAGE) if at not in self.pages)
        self.pages[address] = PAGE, pool
        self.note("segment_map" if self.is_expandable else "segment_alloc", address, PAGE, 9, pool)

    def free(self):
        if self.blocks:
            block = self.blocks[address := self.rng.choice(list(self.blocks))]
            if block["state"] == "active_allocated":
                block["state"] = "active_pending_free"
                self.note("free_requested", address, block["requested_size"])
            if self.rng.random() < 0.8:
                self.note("free_completed", address, self.blocks.pop(address)["requested_size"])

    def empty_cache(self):
        used = [(at, at + block["size"]) for at, block in self.blocks.items()]
        for address in list(self.pages):
            if not any(start < address + PAGE and address < end for start, end in used):
                action = "segment_unmap" if self.is_expandable else "segment_free"
                self.note(action, address, PAGE, 9, self.pages.pop(address)[1])

    def run(self, allocations, frees):
        actions = [self.allocate] * allocations + [self.free] * frees + [self.empty_cache] * 3
        self.rng.shuffle(actions)
        for action in actions:
            action()

    def fail(self):
        self.trace.append({"action": "oom", "size": 99 * MB, "device_free": 0})


def snapshot(devices, first=0):
    return {
        "segments": [segment for device in devices for segment in device.segments()],
        "device_traces": [device.trace[first:] for device in devices],
    }


def state(answer, index):
    [device] = (each for each in answer["devices"] if each["device"] == index)
    figures = {k: n for k, n in device.items() if k not in ("failures", "last_allocated_bytes")}
    lines = {s["where"]: s["bytes"] for s in answer["sites"] if s["device"] == index and s["bytes"]}
    return figures, lines


@pytest.mark.parametrize("is_expandable", [False, True])
def test_each_device_is_read_at_its_last_failure(is_expandable):
    for seed in range(25):
        rng = random.Random(seed)
        devices = [Allocator(rng, index, is_expandable) for index in range(3)]
        truths = {}
        for device in devices:
            for _ in range(device.device):
                device.run(30, 12)
                device.fail()
                truths[device.device] = state(condense(snapshot(devices)), device.device)
        failed_at = len(devices[1].trace) - 1
        for device in devices:
            device.run(rng.randrange(20), rng.randrange(50))
        answer = condense(snapshot(devices))
        assert {index: state(answer, index) for index in (1, 2)} == truths, seed
        assert [each.get("failures") for each in answer["devices"]][-2:] == [1, 2]
        assert all(site["device"] for site in answer["sites"])

        figures, lines = state(condense(snapshot(devices, rng.randrange(failed_at))), 1)
        assert (figures, sum(lines.values())) == (truths[1][0], figures["allocated_bytes"]), seed
        assert all(size <= truths[1][1][at] for at, size in lines.items() if at), seed


def freed_after_failing(asked, segment_size, **more):
    trace = [
        {"action": "oom", "size": MB},
        {"action": "free_requested", "addr": 0, "size": asked},
        {"action": "free_completed", "addr": 0, "size": asked},
        {"action": "segment_free", "addr": 0, "size": segment_size},
    ]
    return {"segments": [], "device_traces": [trace], **more}


@pytest.mark.parametrize(
    ("asked", "segment", "settings", "size"),
    [
        (1, 2 * MB, {}, 512),
        (19 * MB, 20 * MB, {}, 20 * MB),
        (17 * MB, 40 * MB, {"roundup_power2_divisions": {"16": 4}}, 20 * MB),
        (50 * MB, 60 * MB, {"max_split_size": 40 * MB}, 60 * MB),
        (50 * MB, 60 * MB, {"max_split_size": -1}, 50 * MB),
    ],
)
def test_a_freed_block_gets_the_size_that_torch_gave_it(asked, segment, settings, size):
    [device] = condense(freed_after_failing(asked, segment, allocator_settings=settings))["devices"]
    assert (device["allocated_bytes"], device["last_allocated_bytes"]) == (size, 0)


@pytest.mark.parametrize("skipped", ["free_requested", "free_completed"])
def test_either_kind_of_free_is_enough(skipped):
    content = freed_after_failing(4 * MB, PAGE)
    content["device_traces"] = [[e for e in content["device_traces"][0] if e["action"] != skipped]]
    assert condense(content)["devices"][0]["allocated_bytes"] == 4 * MB
