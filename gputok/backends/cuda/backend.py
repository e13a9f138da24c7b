"""The CUDA back end: cuts a batch into slices, and keeps the device busy with them."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from gputok.backends.chunks import Chunk, divide, whole
from gputok.backends.cuda.collate import CudaCollator
from gputok.backends.cuda.gpu import Gpu
from gputok.backends.cuda.runner import Runner, Slice
from gputok.backends.interface import Backend, Source
from gputok.backends.layout import Matrix
from gputok.backends.request import BadText, Frame, Joined, Padding, Request, Tokens
from gputok.errors import DeviceError
from gputok.inputs import containers
from gputok.inputs.rows import HostRows
from gputok.inputs.text import Text, TrustedText
from gputok.inputs.transcode import pack_rows

# These sizes come from the cost model and from the CPU's speed, and have not been tuned on a GPU.
SLICE_WEIGHT = 1 << 25  # Bytes of a text on the device that one run takes.
_CHUNKS_PER_SLICE = 8  # Strings go in smaller parts, so that the device starts sooner; aligned runs too.
HOST_WEIGHT = 1 << 14  # Up to so many characters, the CPU is done before the launches would be.
_UNSYNCED_WEIGHT = 1 << 22


class CudaBackend(Backend):
    def __init__(self, gpu: Gpu, host: Backend) -> None:
        """`host` has the same tables, and takes small batches of strings."""
        self.gpu, self.device, self._host, self.compiled = gpu, gpu.device, host, host.compiled
        self.collator, self.plain = CudaCollator(gpu), Runner(gpu, host.compiled.plain)
        self.pipeline = self.plain.pipeline
        self.slice_weight, self.chunk_weight = SLICE_WEIGHT, SLICE_WEIGHT // _CHUNKS_PER_SLICE
        self.host_weight, self.process = HOST_WEIGHT, os.getpid()

    @functools.cached_property
    def _aligned(self) -> Runner:
        return Runner(self.gpu, self.compiled.aligned, self.compiled.blanks)

    def check_process(self) -> None:
        if self.process != os.getpid():
            raise DeviceError(
                "A CUDA tokenizer cannot be used in a forked process. Give DataLoader workers "
                'tok.to("cpu"), or have them return gputok.Text.from_strings(texts) and tokenize '
                'in the main process, or start them with multiprocessing_context="spawn".'
            )

    def runner_for(self, *batches: Any) -> Backend:
        self.check_process()
        weight = 0
        for texts in batches:
            texts = (texts,) if isinstance(texts, str) else texts
            if not isinstance(texts, list | tuple) or len(texts) > self.host_weight:
                return self
            weight += sum(len(text) + 1 if isinstance(text, str) else self.host_weight + 1 for text in texts)
        return self._host if weight < self.host_weight else self

    def receive(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """They share one pinned buffer and one copy, but come out as tensors of their own."""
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

    def source_of(self, text: Text) -> Source:
        if isinstance(text, TrustedText) or text.device == self.device:
            return text
        return containers.host_rows(text.data, text.offsets)

    def fits_one_run(self, source: Source, request: Request) -> bool:
        if isinstance(source, HostRows):
            return source.weight <= self.chunk_weight
        return source.data.numel() + len(source) <= self._slice_weight(request)

    def prefers_no_sync(self, text: Text) -> bool:
        return len(text.data) + len(text) <= _UNSYNCED_WEIGHT or self.gpu.is_capturing()

    def encode(self, source: Source, request: Request) -> Tokens:
        text = (
            self._start_upload(whole(source))() if isinstance(source, HostRows) else self._whole_slice(source)
        )
        return self._runner(request).run(text, request)

    def encode_padded(
        self, text: Text, specials: int, frame: Frame, padding: Padding
    ) -> tuple[Matrix, torch.Tensor]:
        return self.plain.run_padded(self._whole_slice(text), specials, frame, padding)

    def encode_in_parts(self, source: Source, request: Request, frame: Frame, dtype: torch.dtype) -> Joined:
        encode = self._encode_chunks if isinstance(source, HostRows) else self._encode_slices
        parts, starts, size = [], [], 0
        for tokens, own_frame, opens in encode(source, request, frame):  # type: ignore[arg-type]
            with tokens:
                parts.append(self.collator.join(tokens, own_frame, dtype))
            if opens:
                starts.append(parts[-1].offsets[:-1] + size)
            size += len(parts[-1].ids)
        offsets = torch.cat([*starts, torch.full((1,), size, dtype=torch.int64, device=self.device)])
        locations = [part.locations for part in parts if part.locations is not None]
        return Joined(
            torch.cat([part.ids for part in parts]), offsets, torch.cat(locations) if locations else None
        )

    def _runner(self, request: Request) -> Runner:
        return self._aligned if request.is_aligned else self.plain

    def _slice_weight(self, request: Request) -> int:
        return self.chunk_weight if request.is_aligned else self.slice_weight

    def _whole_slice(self, text: Text) -> Slice:
        trusted = text.trusted.to(self.device) if isinstance(text, TrustedText) else None
        return Slice(text.data.to(self.device), text.offsets.to(self.device), len(text.data), 0, trusted)

    def _encode_slices(
        self, text: Text, request: Request, frame: Frame
    ) -> Iterator[tuple[Tokens, Frame, bool]]:
        """Slices are whole rows, and all about one size, so that they share a workspace."""
        everything, ends = self._whole_slice(text), containers.checked_offsets(text.data, text.offsets)
        places = ends - ends[0] + np.arange(len(ends))
        count = max(-(-places[-1] // self._slice_weight(request)), 1)
        even = np.searchsorted(places, np.arange(count) * places[-1] // count)
        for first, stop in pairwise(np.unique([*even, len(text)]).tolist() if len(text) else (0, 0)):
            offsets, size = everything.offsets[first : stop + 1], int(ends[stop] - ends[first])
            part = everything._replace(offsets=offsets, size=size, position=int(places[first]))
            yield self._runner(request).run(part, request), frame, True

    def _encode_chunks(
        self, rows: HostRows, request: Request, frame: Frame
    ) -> Iterator[tuple[Tokens, Frame, bool]]:
        """Each chunk is packed and sent while the device works on the one before."""
        chunks = list(divide(self, rows, self.chunk_weight, request, frame))
        frames, uploads = [chunk.own_frame(frame, self) for chunk in chunks], [self._start_upload(chunks[0])]
        for k, chunk in enumerate(chunks):
            send_next = functools.partial(uploads.extend, map(self._start_upload, chunks[k + 1 : k + 2]))
            yield self._runner(request).run(uploads.pop()(), request, send_next), frames[k], chunk.opens

    def _start_upload(self, chunk: Chunk) -> Callable[[], Slice]:
        packed = pack_rows(chunk.own_rows(), self.gpu.pinned)
        if packed is None:
            raise BadText
        finish, size = self.gpu.start_upload(packed), len(packed[0])

        def uploaded() -> Slice:
            data, offsets = finish()
            return Slice(data, offsets, size, chunk.position())

        return uploaded
