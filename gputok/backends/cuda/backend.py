"""The CUDA back end: cuts a batch into slices, and keeps the device busy with them."""

import copy
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

import torch

from gputok.backends.chunks import Chunk, PartNumbering, divide, whole
from gputok.backends.cuda import checks
from gputok.backends.cuda.collate import CudaCollator
from gputok.backends.cuda.gpu import Gpu
from gputok.backends.cuda.load import find_slices
from gputok.backends.cuda.program import Programs
from gputok.backends.cuda.runner import Runner, Slice, builds_for
from gputok.backends.interface import Backend, Input
from gputok.backends.layout import Matrix
from gputok.backends.request import BadText, Frame, Joined, Padding, Request, Tokens
from gputok.compile.schedule import Mode, Schedule
from gputok.errors import DeviceError, InvalidValueError
from gputok.inputs import containers
from gputok.inputs.packing import pack_rows, pack_short_strings
from gputok.inputs.rows import HostRows, rows_of_strings
from gputok.inputs.text import Text, TrustedText
from gputok.runtime.kernel import Kernel
from gputok.runtime.signature import Signature

# These sizes come from the GPU model, and have not been tuned on a GPU.
SLICE_WEIGHT = 1 << 25  # Bytes of a text on the device that one run takes.
CHUNK_WEIGHT = 1 << 24  # Characters of strings, each of which may be several bytes.
# Up to so many characters, the CPU's kernels are done before the host had prepared a run and waited for it.
HOST_WEIGHT = 1 << 16
_UNSYNCED_WEIGHT = 1 << 22
_SAMPLING_SHARE = 8  # Samples take so many times smaller runs, since every piece needs the arena.
_IDS = Mode()
# So many strings, each under so many characters on average, are packed whole and then cut on the device.
_MANY_ROWS, _SHORT_ROW = range(1 << 17, 1 << 22), 1 << 7


class CudaBackend(Backend):
    collator: CudaCollator

    def __init__(self, gpu: Gpu, host: Backend, is_checked: bool = True) -> None:
        """`host` has the same tables. It takes small batches of strings, and all if a check fails."""
        self.gpu, self.device, self._host, self.pipeline = gpu, gpu.device, host, host.pipeline
        self.slice_weight, self.chunk_weight, self.host_weight = SLICE_WEIGHT, CHUNK_WEIGHT, HOST_WEIGHT
        self.collator, self.process = CudaCollator(gpu), os.getpid()
        self._programs = Programs(host.pipeline, gpu.tables)
        self._runners: dict[Mode, Runner] = {}
        self._passed: set[Mode] | None = set() if is_checked else None
        self._has_failed = False

    def schedule(self, mode: Mode) -> Schedule:
        return self._programs[mode].schedule

    def kernels(self, mode: Mode) -> Iterator[tuple[Kernel, Signature]]:
        return builds_for(self.pipeline, mode)

    def runner(self, mode: Mode) -> Runner:
        return self._runners.get(mode) or self._runners.setdefault(
            mode, Runner(self.gpu, self._programs, mode)
        )

    def passes_check(self, mode: Mode) -> bool:
        """Whether a mode's kernels can be used. The first time, it runs them on a sample."""
        if self._passed is not None and not self._has_failed and mode not in self._passed:
            found = functools.partial(checks.encodings, self._unchecked(), mode)
            expected = functools.partial(checks.encodings, self._host, mode)
            self._has_failed |= not checks.passes(self.gpu, found, expected)
            self._passed.add(mode)
        return not self._has_failed

    def _unchecked(self) -> "CudaBackend":
        """One with the same tables, but with its own workspaces and its own idea of how text grows."""
        other = copy.copy(self)
        other._passed, other._runners, other.slice_weight = None, {}, checks.SLICE_WEIGHT
        return other

    def check_process(self) -> None:
        if self.process != os.getpid():
            raise DeviceError(
                "A CUDA tokenizer cannot be used in a forked process. Give DataLoader workers "
                'tok.to("cpu"), or have them return gputok.Text.from_strings(texts) and tokenize '
                'in the main process, or start them with multiprocessing_context="spawn".'
            )

    def runner_for(self, *batches: object, request: Request = Request()) -> Backend:  # noqa: B008
        self.check_process()
        return self._host if self._are_small(batches) or not self.passes_check(request.mode) else self

    def _are_small(self, batches: Sequence[object]) -> bool:
        """Whether they are strings with fewer characters than `host_weight`. It stops counting there."""
        left = self.host_weight
        for texts in batches:
            texts = (texts,) if isinstance(texts, str) else texts
            if not isinstance(texts, list | tuple) or len(texts) >= left:
                return False
            left -= len(texts)
            for text in texts:
                if not isinstance(text, str) or (left := left - len(text)) <= 0:
                    return False
        return True

    def receive(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """They share one pinned buffer and one copy, but come out as tensors of their own."""
        if self.gpu.is_lost:
            return list(tensors)
        bounds = [0, *accumulate(-(-tensor.nbytes // 256) * 256 for tensor in tensors)]

        def parts(memory: torch.Tensor) -> list[torch.Tensor]:
            return [memory[at : at + t.nbytes].view(t.dtype).view(t.shape) for at, t in zip(bounds, tensors)]

        staged = self.gpu.pinned(bounds[-1], torch.uint8)
        for part, tensor in zip(parts(staged), tensors):
            part.copy_(tensor)
        # With `.data`, autograd does not take a change to one for a change to all. Those of another
        # dtype are cloned, since torch.save refuses memory that is viewed as two.
        received = parts(staged.to(self.device, non_blocking=True))
        return [part.data if part.dtype == tensors[0].dtype else part.clone() for part in received]

    def source_of(self, text: Text) -> Input:
        if isinstance(text, TrustedText) or text.device == self.device:
            return text
        return containers.host_rows(text.data, text.offsets)

    def source_of_strings(self, texts: Sequence[object]) -> Input:
        if len(texts) in _MANY_ROWS:
            sample = [text for text in texts[:: len(texts) // 256 + 1] if isinstance(text, str)]
            joined = "".join(text[: 4 * _SHORT_ROW] for text in sample)
            capacity = 2 * len(texts) * (len(joined.encode(errors="replace")) // (len(sample) or 1) + 8)
            is_short = sum(map(len, sample)) < _SHORT_ROW * len(sample)
            if is_short and (packed := pack_short_strings(texts, capacity, self.gpu.pinned)):
                return Text(*self.gpu.start_upload(packed)())
        return rows_of_strings(texts)

    def fits_one_run(self, source: Input, request: Request) -> bool:
        if isinstance(source, HostRows):
            return source.weight <= self._limit(self.chunk_weight, request)
        return source.data.numel() + len(source) <= self._limit(self.slice_weight, request)

    def prefers_no_sync(self, text: Text) -> bool:
        is_small = text.data.numel() + len(text) <= _UNSYNCED_WEIGHT
        return not self._has_failed and (is_small or self.gpu.is_capturing())

    def encode(self, source: Input, request: Request) -> Tokens:
        text = (
            self._start_upload(whole(source))() if isinstance(source, HostRows) else self._whole_slice(source)
        )
        return self._run(text, request)

    def encode_padded(
        self, text: Text, specials: int, frame: Frame, padding: Padding, asserts: bool = False
    ) -> tuple[Matrix, torch.Tensor]:
        """If it `asserts`, bad input fails an assertion on the device, and the status means nothing."""
        whole_text = Slice(text.data, text.offsets, text.data.numel())
        return self.runner(_IDS).run_padded(whole_text, specials, frame, padding, asserts)

    def encode_in_parts(self, source: Input, request: Request, frame: Frame, dtype: torch.dtype) -> Joined:
        if isinstance(source, HostRows):
            rows, runs = source.size, self._encode_chunks(source, request, frame)
        else:
            rows, runs = len(source), self._encode_slices(source, request, frame)
        offsets, parts, numbering, row, size = (
            self.gpu.empty(rows + 1, torch.int64),
            [],
            PartNumbering(),
            0,
            0,
        )
        for tokens, own_frame, chunk in runs:
            with tokens:
                shifts = numbering.shifts(chunk, tokens, own_frame) if chunk else {}
                row -= bool(chunk and not chunk.opens)
                parts.append(self.collator.join_part(tokens, own_frame, dtype, offsets[row:], size, shifts))
            row, size = row + tokens.rows, size + len(parts[-1].ids)
        columns = {name: _joined([part.columns[name] for part in parts]) for name in parts[0].columns}
        return Joined(_joined([part.ids for part in parts]), offsets, columns)

    def _run(self, text: Slice, request: Request, meanwhile: Callable[[], None] | None = None) -> Tokens:
        mode = request.mode
        return self.runner(mode).run(
            text, request, lambda: self.passes_check(mode._replace(shares_long_runs=True)), meanwhile
        )

    def _limit(self, weight: int, request: Request) -> int:
        return weight if request.sampling is None else max(weight // _SAMPLING_SHARE, 1)

    def _whole_slice(self, text: Text) -> Slice:
        trusted = text.trusted.to(self.device) if isinstance(text, TrustedText) else None
        return Slice(text.data.to(self.device), text.offsets.to(self.device), len(text.data), 0, trusted)

    def _encode_slices(
        self, text: Text, request: Request, frame: Frame
    ) -> Iterator[tuple[Tokens, Frame, Chunk | None]]:
        """Slices are whole rows, and all about one size, so that they share a workspace."""
        everything, weight = self._whole_slice(text), self._limit(self.slice_weight, request)
        most = everything.length // weight + 1
        found = self.gpu.empty(2 * (most + 1), torch.int64)
        self.gpu.run(find_slices, most + 1, everything.as_rows(0), weight, most, found)
        words = self.gpu.read(found)
        bounds = list(dict.fromkeys(zip(words[::2], words[1::2])))
        # Each run checks its own rows' offsets. These must be sound before any memory is sized by them.
        for (first, start), (stop, end) in pairwise([(0, 0), *bounds, (len(text), everything.size)]):
            if first > stop or start > end:
                raise InvalidValueError(containers.BAD_OFFSETS)
        for (first, start), (stop, end) in pairwise(bounds * 2 if len(bounds) == 1 else bounds):
            offsets, position = everything.offsets[first : stop + 1], start - bounds[0][1] + first
            part = everything._replace(offsets=offsets, size=end - start, position=position)
            yield self._run(part, request), frame, None

    def _encode_chunks(
        self, rows: HostRows, request: Request, frame: Frame
    ) -> Iterator[tuple[Tokens, Frame, Chunk | None]]:
        """Each chunk is packed and sent while the device works on the one before."""
        count = -(-rows.weight // self._limit(self.chunk_weight, request)) or 1
        chunks = list(divide(self, rows, rows.weight // count + 1, request, frame)) or [whole(rows)]
        frames, uploads = [chunk.own_frame(frame, self) for chunk in chunks], [self._start_upload(chunks[0])]
        for k, chunk in enumerate(chunks):
            send_next = functools.partial(uploads.extend, map(self._start_upload, chunks[k + 1 : k + 2]))
            yield self._run(uploads.pop()(), request, send_next), frames[k], chunk

    def _start_upload(self, chunk: Chunk) -> Callable[[], Slice]:
        packed = pack_rows(chunk.rows, self.gpu.pinned, chunk.first, chunk.stop)
        if packed is None:
            raise BadText
        finish, size = self.gpu.start_upload(packed), len(packed[0])

        def uploaded() -> Slice:
            data, offsets = finish()
            return Slice(data, offsets, size, chunk.position(), None, chunk.closes)

        return uploaded


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
