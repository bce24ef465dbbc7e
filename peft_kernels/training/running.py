"""`train`: one run, from its settings to a finished folder."""

import contextlib
import dataclasses
import os
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist

from peft_kernels import api
from peft_kernels.checkpoint import files
from peft_kernels.models.patch.dispatch import gathered
from peft_kernels.training import card
from peft_kernels.training.folder import CHECKPOINT, Folder
from peft_kernels.training.loop import Loop, arguments_for
from peft_kernels.training.metrics import evaluate
from peft_kernels.training.predicting import Predictor
from peft_kernels.training.preparing import Data, build_model, build_stream
from peft_kernels.training.recipes import recipe_of
from peft_kernels.training.settings import Settings
from peft_kernels.training.spec import default_dtype

_FREE_ON_RESUMING = ("tasks", "save_steps", "fsdp", "accumulate", "gradient_checkpointing")  # the data has its digest


class Watcher:
    """Is told how a run goes. This one shows nothing."""

    def say(self, message: str) -> None:
        pass

    def step(self, done: int, steps: int, loss: float, tokens: int) -> None:
        pass


def _check_same(earlier: dict[str, Any], run: dict[str, Any], folder: Folder) -> None:
    ending = "a run resumes only as it began; pass --overwrite to start again"
    for name, value in run["settings"].items():
        if name not in _FREE_ON_RESUMING and (was := earlier["settings"].get(name, value)) != value:
            raise ValueError(f"{name} is {value!r}, and in {folder.path} it was {was!r}: {ending}")
    if earlier.get("data") != run["data"]:
        raise ValueError(f"the training data is not what the run in {folder.path} had: {ending}")


def _wait() -> None:
    if dist.is_initialized():
        dist.barrier()


def _save(model: Any, tokenizer: Any, folder: Folder, writes: bool) -> None:
    if writes:
        folder.clear_result()
    if hasattr(model, "adapter_record"):
        api.save(model, folder.path)
    else:
        names = {parameter: key for key, parameter in reversed(model.state_dict(keep_vars=True).items())}
        state = {key: gathered(tensor.detach()).cpu() for tensor, key in names.items()}  # a tied weight once
        if writes:
            model.save_pretrained(folder.path, state_dict=state, max_shard_size="1000GB")
    if writes:
        tokenizer.save_pretrained(folder.path)


def _steps(settings: Settings, data: Data, run: dict[str, Any], folder: Folder, resumed: Any, watcher: Watcher) -> None:
    """Trains and saves the model, and adds to `run` how that went."""
    recipe, dtype = recipe_of(settings.method, len(settings.tasks)), settings.dtype or default_dtype()
    arguments = arguments_for(settings, str(folder.path), recipe.trains_backbone)
    model, tokenizer = build_model(settings, recipe, data, dtype, watcher.say)
    stream, writes = build_stream(settings, data, tokenizer, watcher.say), arguments.process_index == 0
    rate, sizes = settings.learning_rate or recipe.rate_for(model.config.model_type), api.explain(model)
    run |= {"steps": stream.steps, "learning_rate": rate, "dtype": dtype, "rows": [len(own) for own in data.train]}
    run["parameters"] = {"trained": sizes.trainable, "adapter": sizes.adapter, "all": sizes.total}
    watcher.say(
        f"{data.spec.kind}, {sum(run['rows']):,} rows" + f", {len(data.spec.labels)} labels" * bool(data.spec.labels)
        + f": {sizes.trainable:,} of {sizes.total:,} parameters train, for {stream.steps:,} steps at {rate:g}"
    )  # fmt: skip
    loop = Loop(model, arguments, settings, rate, autocast=recipe.trains_backbone and dtype == "bfloat16")
    if resumed is not None:
        loop.restore(files.read_tensors(folder.path, CHECKPOINT), resumed["losses"])
        watcher.say(f"resuming after step {len(loop.losses):,}")
    started = time.perf_counter() - (0 if resumed is None else resumed["seconds"])

    def after_step() -> None:
        done = len(loop.losses)
        run.update(seconds=time.perf_counter() - started, losses=loop.losses)
        if done % settings.save_steps == 0 or done == stream.steps:
            state = loop.state()
            if writes:
                folder.write_checkpoint(run, state)
        watcher.step(done, stream.steps, loop.losses[-1], int(stream.tokens[done - 1]))

    _wait()  # all have looked at the folder
    run |= {"tokens": int(stream.tokens.sum()), "seconds": time.perf_counter() - started, "losses": loop.losses}
    loop.run(stream, after_step)
    _save(model, tokenizer, folder, writes)
    _wait()


def _run(settings: Settings, folder: Folder, resume: bool, is_first: bool, watcher: Watcher) -> dict[str, Any]:
    data = Data(settings, recipe_of(settings.method, len(settings.tasks)), watcher.say)
    run: dict[str, Any] = {"settings": dataclasses.asdict(settings), "data": data.digest()}
    if (earlier := folder.earlier() if resume else None) is not None:
        _check_same(earlier, run, folder)
        if not folder.has(CHECKPOINT):
            if [task["eval"] for task in earlier["settings"]["tasks"]] != [task.eval for task in settings.tasks]:
                raise ValueError(f"the run in {folder.path} is finished, and was scored on other files; use predict")
            watcher.say(f"the run in {folder.path} is finished already")
            return earlier
    elif resume:
        watcher.say(f"{folder.path} has no checkpoint, so the run starts from its first step")
    _steps(settings, data, run, folder, earlier, watcher)
    if is_first:  # what is scored is what was saved
        predictor = Predictor(folder.path, data.spec, dtype=run["dtype"]) if data.eval else None
        run["metrics"] = {
            settings.tasks[task].name or "eval": evaluate(
                predictor, task, examples, settings.tasks[task].eval, watcher.say
            )
            for task, examples in data.eval.items()
        }
        card.write(folder.path, data.spec, run)
        folder.finish(data.spec, run)
    return run


def train(
    settings: Settings,
    out: str | os.PathLike[str],
    *,
    resume: bool = False,
    overwrite: bool = False,
    watcher: Watcher | None = None,
) -> dict[str, Any]:
    """What `peft-kernels train` does. Returns the run's record, which in the first process has the `metrics`."""
    if resume and overwrite:
        raise ValueError("resume and overwrite contradict each other; give one of them")
    folder, is_first = Folder(Path(out)), os.environ.get("RANK", "0") == "0"
    watcher = watcher if watcher is not None and is_first else Watcher()
    for name, path in ("model", settings.model), ("vocab", settings.vocab):
        if isinstance(path, str) and os.path.realpath(path) == os.path.realpath(out):
            raise ValueError(f"{out} is the {name} that the run starts from, and would be lost; name another folder")
    with folder.claimed() if is_first else contextlib.nullcontext():
        folder.check_free(resume, overwrite)
        return _run(settings, folder, resume, is_first, watcher)
