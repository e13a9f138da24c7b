"""Makes shards on a Ray cluster. Ray places the actors, restarts them and retries their work."""

import os
from collections.abc import Sequence
from pathlib import Path

import ray
import torch

from gputok.corpus.kinds import Part
from gputok.corpus.manifest import Options, ShardEntry
from gputok.corpus.shard import Made, Plan, make_shards
from gputok.errors import DeviceError, GputokError, NotFoundError
from gputok.tokenizer import Tokenizer

_RETRIES = 5


class _Actor:
    def __init__(self, tok: Tokenizer, on_gpu: bool, options: Options, folder: Path) -> None:
        torch.set_num_threads(4 if on_gpu else 1)
        self.tok, self.options, self.folder = tok.to("cuda") if on_gpu else tok, options, folder

    def make(self, number: int, parts: Sequence[Part]) -> tuple[int, ShardEntry | GputokError]:
        paths = [str(self.folder), *(part.file.path for part in parts if part.file.dataset is None)]
        if not all(map(os.path.exists, paths)):
            return number, NotFoundError(
                "Every node of the cluster must see the inputs and the output at the same paths."
            )
        try:
            (made,) = make_shards(self.tok, self.options, self.folder, {number: parts})
            return made
        except GputokError as error:
            return number, error


def make_shards_on_ray(
    address: str,
    tok: Tokenizer,
    use_gpus: bool,
    options: Options,
    folder: Path,
    shards: Plan,
) -> Made:
    was_connected, actors = ray.is_initialized(), []
    try:
        if not was_connected:
            ray.init(address=address, log_to_driver=False, logging_level="error")
        resources = ray.cluster_resources()
        gpus = int(resources.get("GPU", 0)) if use_gpus else 0
        # Half a CPU each, so that the actors of a lost node have room to start again on another.
        worker = ray.remote(
            num_cpus=0.5,
            num_gpus=int(gpus > 0),
            max_restarts=_RETRIES,
            max_task_retries=_RETRIES,
            scheduling_strategy="SPREAD",
        )(_Actor)
        shared, count = ray.put(tok.to("cpu")), gpus or max(int(resources.get("CPU", 1)), 1)
        actors = [worker.remote(shared, gpus > 0, options, folder) for _ in range(min(count, len(shards)))]
        pool = ray.util.ActorPool(actors)
        for number, entry in pool.map_unordered(
            lambda actor, job: actor.make.remote(*job), list(shards.items())
        ):
            if isinstance(entry, GputokError):
                raise entry
            yield number, entry
    except (ray.exceptions.RayError, ConnectionError) as error:
        raise DeviceError(
            f"The Ray cluster at {address} failed. The finished shards are good. {error}"
        ) from error
    finally:
        for actor in actors:
            ray.kill(actor)
        if not was_connected:
            ray.shutdown()
