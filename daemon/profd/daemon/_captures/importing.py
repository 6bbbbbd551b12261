"""Stores a capture that a client has gathered from other hosts."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from profd.agent._shared import reasons
from profd.daemon._bus import Bus
from profd.daemon._captures import arming
from profd.daemon._captures.results import evict
from profd.daemon._store.checker import Checker
from profd.daemon._store.store import SUMMARY, Store
from profd.daemon._tasks import uninterrupted
from profd.model import Artifact, Capture, Invalid, ProfdError, State, Target

_FILE = re.compile(r"[0-9][0-9a-z.-]{0,100}\.zst")


class Importer:
    def __init__(self, store: Store, checker: Checker, bus: Bus) -> None:
        self._store = store
        self._checker = checker
        self._bus = bus

    async def add(self, capture: Capture, chunks: AsyncIterator[bytes]) -> Capture:
        store = self._store
        _validate(capture, store.limit)
        self._checker.prestart()
        creating = asyncio.ensure_future(asyncio.to_thread(store.create))
        try:
            capture = replace(capture, id=await uninterrupted(creating), created=time.time())
            for artifact in capture.artifacts:
                await self._receive(capture.id, artifact, chunks)
            capture = await uninterrupted(asyncio.to_thread(self._masked, capture))
            await _in_thread(store.save, capture)
            if capture.artifacts:
                capture = await self._summarise(capture)
        except BaseException as error:  # including the cancellation when the client disconnects
            if not creating.cancelled() and creating.exception() is None:
                await _in_thread(arming.discard, store, creating.result())
            if isinstance(error, OSError):
                raise arming.unwritable_error(store, error) from None
            raise
        await uninterrupted(self._release(capture))
        return capture

    async def _release(self, capture: Capture) -> None:
        await evict(self._store, self._bus)
        await asyncio.to_thread(self._store.unlock, capture.id)
        self._bus.publish("capture.imported", capture_id=capture.id, detail=capture.state.value)

    async def _receive(
        self, capture_id: str, artifact: Artifact, chunks: AsyncIterator[bytes]
    ) -> None:
        digest, size = hashlib.sha256(), 0
        path = self._store.folder(capture_id) / artifact.file
        await _in_thread(_append, path, b"")
        while size < artifact.size and (chunk := await anext(chunks, b"")):
            size += len(chunk)
            digest.update(chunk)
            await _in_thread(_append, path, chunk, size >= artifact.size)
        if digest.hexdigest() != artifact.sha256:
            raise Invalid(f"{artifact.file} does not match its checksum. Capture again.")

    def _masked(self, capture: Capture) -> Capture:
        mask = partial(self._store.mask, capture.id)
        targets = (replace(t, artifacts=tuple(map(mask, t.artifacts))) for t in capture.targets)
        return replace(capture, targets=tuple(targets))

    async def _summarise(self, capture: Capture) -> Capture:
        """Summarise all hosts' traces together.

        Each host has already checked its own, so a failure here costs only the summary.
        """
        try:
            checked = await self._checker.check(self._store.folder(capture.id))
        except ProfdError as error:
            result = replace(capture, notes=(*capture.notes, f"There is no summary: {error}."))
        else:
            await _in_thread(self._store.write, capture.id, SUMMARY, [bytes(checked.summary)])
            problems = (target.problem for target in checked.targets)
            targets = tuple(map(_fail_if_unreadable, capture.targets, problems))
            result = replace(capture, targets=targets, state=State.of_all(t.state for t in targets))
        if result != capture:
            await _in_thread(self._store.save, result)
        return result


async def _in_thread(write: Callable[..., None], *arguments: object) -> None:
    """A cancelled import removes its folder, which it can do only once no thread writes there."""
    await uninterrupted(asyncio.to_thread(write, *arguments))


def _append(path: Path, data: bytes, sync: bool = False) -> None:
    with path.open("ab") as file:
        file.write(data)
        if sync:
            file.flush()
            os.fsync(file)


def _fail_if_unreadable(target: Target, problem: str) -> Target:
    if not problem:
        return target
    reason = f"The trace cannot be read here: {problem.rstrip('.')}. Use one version of profd."
    return replace(target, state=State.FAILED, reason=reason, reason_code=reasons.UNREADABLE)


def _validate(capture: Capture, limit: int) -> None:
    names = [artifact.file for artifact in capture.artifacts]
    if not all(map(_FILE.fullmatch, names)) or len(set(names)) < len(names):
        raise Invalid("Each artifact needs a name of its own, like 0-1234-0.kineto.zst.")
    if not (capture.targets and capture.state.final):
        raise Invalid("Only a capture that has ended can be imported.")
    if (size := sum(artifact.size for artifact in capture.artifacts)) > limit:
        raise ProfdError(
            f"The capture takes {size:,} bytes, and the store's limit is {limit:,}. "
            "Raise PROFD_STORE_LIMIT and restart the daemon, or choose fewer --ranks."
        )
