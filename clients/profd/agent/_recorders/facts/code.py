"""What the job's own bytecode shows: where its loops are, and which lines name a setting.

A setting such as anomaly mode is made once, long before any stack is sampled. No file is read, and
none of the job's code runs.
"""

from __future__ import annotations

import dis  # torch has imported it
import sys
from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from time import thread_time
from types import CodeType, FunctionType, ModuleType
from typing import Any

from profd.agent._process import stacks, threads
from profd.agent._shared.paths import AGENT_FILES, is_own

_SETTINGS = frozenset(
    """set_detect_anomaly detect_anomaly double float64 set_default_dtype half float16 bfloat16
    autocast set_float32_matmul_precision allow_tf32 mkldnn sdpa_kernel tracemalloc settrace
    set_num_threads DataLoader num_workers dataloader_num_workers pad pad_sequence max_length
    gradient_checkpointing gradient_checkpointing_enable use_cache no_sync DistributedDataParallel
    Adam AdamW SGD eval_steps val_check_interval save_steps every_n_train_steps logging_steps
    log_every_n_steps""".split()  # noqa: SIM905
)
_JUMPS_BACK = [dis.opmap[name] for name in ("JUMP_BACKWARD", "JUMP_ABSOLUTE") if name in dis.opmap]
_MAX_RUNNING, _MAX_CODES, _MAX_FOUND = 200, 5000, 200
_MAX_CODE_BYTES = 20_000
_BUDGET_S = 0.015


class Code:
    def __init__(self) -> None:
        self._running: dict[int, CodeType] = {}

    def note_running(self, ident: int) -> None:
        if len(self._running) < _MAX_RUNNING:
            codes = stacks.codes_of(ident)
            self._running.update((id(code), code) for code in codes if is_own(code.co_filename))

    def facts(self) -> dict[str, Any]:
        """The functions that were seen to run come first, in case the budget runs out."""
        self.note_running(threads.main_ident())
        running, done = dict(self._running), set()
        read, loops, mentions = [], [], []
        end = thread_time() + _BUDGET_S
        for code in islice(chain(running.values(), _nested(running.values()), _all()), _MAX_CODES):
            if thread_time() > end:
                break
            if id(code) in done or len(code.co_code) > _MAX_CODE_BYTES:
                continue
            done.add(id(code))
            place = (stacks.function_name(code), code.co_filename)
            if id(code) in running:
                read.append(place)
                loops += [(*place, *lines) for lines in _loops(code)]
            mentions += [(*place, line, name) for name, line in _mentions(code)]
        return {"read": read, "loops": loops[:_MAX_FOUND], "mentions": mentions[:_MAX_FOUND]}


def _all() -> Iterator[CodeType]:
    """The functions and methods of the job's own modules. Only types are asked."""
    own: dict[str, bool] = {}
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        folder = file[: file.rfind("/") + 1] if type(file) is str else AGENT_FILES
        if folder not in own:
            own[folder] = is_own(folder)
        if own[folder]:
            values = list(vars(module).values())
            values += [v for c in values if type(c) is type for v in list(vars(c).values())]
            codes = (value.__code__ for value in values if type(value) is FunctionType)
            yield from _nested(code for code in codes if is_own(code.co_filename))


def _nested(codes: Iterable[CodeType]) -> Iterator[CodeType]:
    for code in codes:
        yield code
        yield from _nested(each for each in code.co_consts if type(each) is CodeType)


def _lines(code: CodeType) -> tuple[list[int], list[int]]:
    """The offsets at which lines begin, and those lines."""
    known = [(start, line) for start, _, line in code.co_lines() if line]
    return [start for start, _ in known], [line for _, line in known]


def _loops(code: CodeType) -> set[tuple[int, int]]:
    """The first and the last line of each."""
    if not any(each in code.co_code[::2] for each in _JUMPS_BACK):
        return set()
    starts, lines = _lines(code)
    bodies = (
        lines[max(bisect(starts, each.argval) - 1, 0) : bisect(starts, each.offset)]
        for each in dis.get_instructions(code)
        if "JUMP" in each.opname and type(each.argval) is int and each.argval < each.offset
    )
    return {(min(body), max(body)) for body in bodies if body}


def _mentions(code: CodeType) -> set[tuple[str, int]]:
    if _SETTINGS.isdisjoint(chain(code.co_names, *map(_words, code.co_consts))):
        return set()
    starts, lines = _lines(code)
    found: set[tuple[str, int]] = set()
    for each in dis.get_instructions(code):
        if each.opcode in dis.hasconst or (
            each.opcode in dis.hasname and "IMPORT" not in each.opname
        ):
            value = code.co_consts[each.arg or 0] if each.opcode in dis.hasconst else each.argval
            line = lines[max(bisect(starts, each.offset) - 1, 0)]
            found.update((name, line) for name in _SETTINGS.intersection(_words(value)))
        elif each.opname == "IMPORT_NAME":  # its names were in the constant just before it
            line = lines[max(bisect(starts, each.offset) - 1, 0)]
            found = {pair for pair in found if pair[1] != line}
    return found


def _words(value: object) -> Iterable[str]:
    """A call's keywords are a tuple of constants."""
    values = value[:40] if type(value) is tuple else (value,)
    return [each for each in values if type(each) is str]
