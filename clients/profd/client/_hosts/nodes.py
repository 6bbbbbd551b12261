"""Connects to all of a fleet's hosts, and runs one piece of work on each at the same time."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from profd.client._hosts.discovery import Host
from profd.client._hosts.node import Node
from profd.config import Settings
from profd.model import ProfdError

T = TypeVar("T")

MAX_THREADS = 256


class Nodes:
    """A node whose work raises a `ProfdError` drops out, and keeps that as its `error`."""

    def __init__(self, hosts: Sequence[Host], settings: Settings) -> None:
        self.all: list[Node] = []
        self._hosts = hosts
        self._settings = settings
        self._pool = ThreadPoolExecutor(MAX_THREADS, "profd-fleet")

    @property
    def live(self) -> list[Node]:
        return [node for node in self.all if node.error is None]

    def connect(self) -> None:
        """Connect afresh, so that a host that dropped out earlier gets another chance."""
        for node in self.all:
            node.close()
        self.all = [Node(host, self._settings) for host in self._hosts]
        self.run(Node.connect, self.all)
        by_instance: dict[str, Node] = {}
        for node in self.live:
            if by_instance.setdefault(node.instance, node) is not node:  # one host, by two names
                node.close()
                self.all.remove(node)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for node in self.all:
            node.close()

    def start(self, work: Callable[[Node], object], nodes: Sequence[Node]) -> list[Future[None]]:
        """Start the work on each node, without waiting for it."""

        def attempt(node: Node) -> None:
            try:
                work(node)
            except ProfdError as error:
                node.error = error

        return [self._pool.submit(attempt, node) for node in nodes]

    def run(self, work: Callable[[Node], T], nodes: Sequence[Node]) -> dict[Node, T]:
        """The result from each node where the work succeeds. Raises if it fails on all of them."""
        results: dict[Node, T] = {}
        for future in self.start(lambda node: results.update({node: work(node)}), nodes):
            future.result()
        raise_if_all_failed(nodes)
        return {node: results[node] for node in nodes if node in results}


def merge_streams(
    streams: Mapping[Node, Iterator[T]], on_failure: Callable[[str, ProfdError], None]
) -> Iterator[tuple[Node, T]]:
    """Yield the items of all streams as they arrive. Raises if every stream fails.

    Each stream gets a thread of its own, since streams last and may outnumber the pool's threads.
    """
    arrivals: queue.SimpleQueue[tuple[Node, T | Exception | None]] = queue.SimpleQueue()

    def forward(node: Node) -> None:
        try:
            for item in streams[node]:
                arrivals.put((node, item))
            arrivals.put((node, None))
        except Exception as error:
            arrivals.put((node, error))

    try:
        for node in streams:
            threading.Thread(target=forward, args=(node,), name="profd-fleet", daemon=True).start()
        open_streams = len(streams)
        while open_streams:
            node, item = arrivals.get()
            if item is None:
                open_streams -= 1
            elif isinstance(item, ProfdError):
                open_streams -= 1
                node.error = item
                raise_if_all_failed(list(streams))
                on_failure(node.name, item)
            elif isinstance(item, Exception):
                raise item
            else:
                yield node, item
    finally:
        for node in streams:
            node.close()  # which ends its stream, and so its thread


def raise_if_all_failed(nodes: Sequence[Node]) -> None:
    errors = [node.error for node in nodes if node.error is not None]
    if nodes and len(errors) == len(nodes):
        others = f" The other {len(nodes) - 1} failed too." if len(nodes) > 1 else ""
        where = "" if nodes[0].name in str(errors[0]) else f"On {nodes[0].name}: "
        raise type(errors[0])(f"{where}{errors[0]}{others}")
