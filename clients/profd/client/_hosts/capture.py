"""One capture that spans many hosts: arming it, following it, and merging it into this store."""

from __future__ import annotations

import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from msgspec.structs import replace

from profd.client._hosts.node import Node
from profd.client._hosts.nodes import MAX_THREADS, Nodes
from profd.client._transfer import upload
from profd.config import Settings, ensure_daemon
from profd.model import Capture, Options, Process, ProfdError, State, Target, jobs

_MAX_DOWNLOADS = 8
_PROGRESS_S = 0.1
_HOSTS_NAMED = 8


class FleetCapture:
    def __init__(self, nodes: Nodes, settings: Settings) -> None:
        self._nodes = nodes
        self._settings = settings
        self._plan = Capture(id="")
        """The parts of the capture that no host knows: its plan, and the ranks that are missing."""
        self._following: list[Future[None]] = []
        self._changed = threading.Event()

    def arm(
        self, chosen: Sequence[Process], absent: Sequence[Target], options: Options, round_s: float
    ) -> Capture:
        """`round_s` is how long it has just taken to ask every host for its processes."""
        # Arming takes another such round, with a write to disk on each host.
        lead_s = jobs.arming_time_s(len(chosen)) + 2 * min(round_s, 1)
        plan = jobs.plan_start(chosen, options, time.time() + lead_s)
        by_host: dict[str, list[Target]] = {}
        for target in plan.targets:
            by_host.setdefault(target.host, []).append(target)
        for node in self._nodes.all:
            node.capture = Capture(id="", targets=tuple(by_host.get(node.name, ())))
        self._plan = Capture(
            id="",
            options=plan.options,
            targets=tuple(absent),
            alignment=plan.alignment,
            notes=plan.notes,
        )
        try:
            self._nodes.run(lambda node: node.trigger(plan.options), self._recording())
        except KeyboardInterrupt:
            self.cancel()
            raise
        self._following = self._nodes.start(
            lambda node: node.follow(self._changed.set), self._recording()
        )
        for future in self._following:
            future.add_done_callback(lambda _: self._changed.set())
        return self._merged()

    def watch(self) -> Iterator[Capture]:
        while True:
            self._changed.clear()
            ended = all(future.done() for future in self._following)
            yield self._merged()
            if ended:
                return
            self._changed.wait()
            wait(self._following, _PROGRESS_S)

    def stop(self) -> None:
        # The shared pool may be full of threads that are following the capture.
        with ThreadPoolExecutor(MAX_THREADS) as pool:
            list(pool.map(Node.stop, self._recording()))

    def cancel(self) -> None:
        with ThreadPoolExecutor(MAX_THREADS) as pool:
            list(pool.map(Node.cancel, self._recording()))

    def collect(self, progress: Callable[[int, int], None]) -> Capture:
        for future in self._following:
            future.result()
        nodes = self._recording()
        with tempfile.TemporaryDirectory(prefix="profd-hosts-") as folder:
            try:
                self._download(nodes, Path(folder), progress)
                ensure_daemon(self._settings)
                capture = upload(self._settings, self._merged(), Path(folder))
            except (ProfdError, OSError) as error:
                kept = ", ".join(f"{n.capture.id} on {n.name}" for n in nodes[:_HOSTS_NAMED])
                raise ProfdError(
                    f"The traces cannot be kept here: {str(error).rstrip('.')}. They stay in their "
                    f"hosts' stores, as {kept}{' and so on' if nodes[_HOSTS_NAMED:] else ''}."
                ) from None
        # A host with a failed target keeps its capture, since a late trace may still be added.
        copied = [
            n for n in self._recording() if all(t.state.has_result for t in n.capture.targets)
        ]
        self._nodes.run(Node.remove_capture, copied)
        return capture

    def _download(
        self, nodes: list[Node], folder: Path, progress: Callable[[int, int], None]
    ) -> None:
        total = sum(artifact.size for node in nodes for artifact in node.capture.artifacts)
        chunk_sizes: list[int] = []
        slots = threading.Semaphore(_MAX_DOWNLOADS)

        def download(node: Node) -> None:
            with slots:
                node.download(folder, str(self._nodes.all.index(node)), chunk_sizes.append)

        downloads = self._nodes.start(download, nodes)
        while wait(downloads, _PROGRESS_S).not_done:
            progress(sum(chunk_sizes), total)
        for future in downloads:
            future.result()
        progress(total, total)

    def _merged(self) -> Capture:
        nodes = self._nodes.all
        targets = [*self._plan.targets, *(t for node in nodes for t in node.targets())]
        targets.sort(key=lambda target: (target.rank is None, target.rank or 0))
        state = State.of_all(target.state for target in targets)
        caller = next((node.capture.caller for node in nodes if node.capture.id), "")
        return replace(self._plan, state=state, targets=tuple(targets), caller=caller)

    def _recording(self) -> list[Node]:
        """The live nodes that have targets in this capture."""
        return [node for node in self._nodes.live if node.capture.targets]
