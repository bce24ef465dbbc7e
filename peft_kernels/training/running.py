"""`train`: one run, from its settings to a finished folder."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from peft_kernels import api
from peft_kernels.checkpoint import files
from peft_kernels.models.patch.dispatch import gathered
from peft_kernels.training import card, digests, divergence, losses, rates, resuming, scaling, validating
from peft_kernels.training.batching import without_labels
from peft_kernels.training.data import Data, digest_of
from peft_kernels.training.earlier import Earlier
from peft_kernels.training.evaluating import scored
from peft_kernels.training.folder import CHECKPOINT, FORMAT, Folder
from peft_kernels.training.loop import Loop, arguments_for
from peft_kernels.training.predictor import Predictor
from peft_kernels.training.preparing import build_model, build_stream
from peft_kernels.training.recipes import DEFAULT, DEFAULT_FOR_CHAT, recipe_of
from peft_kernels.training.settings import Settings, name_of_folder, relative
from peft_kernels.training.spec import NAMED, default_dtype
from peft_kernels.training.stream import Stream

Record = dict[str, Any]
_MEASURED = 16  # rows on which the head's rate is measured, and divergence is watched for


class Watcher:
    """Is told how a run goes. This one shows nothing."""

    def say(self, message: str) -> None:
        pass

    def step(self, done: int, steps: int, loss: float, tokens: int) -> None:
        pass


def _wait() -> None:
    if dist.is_initialized():
        dist.barrier()


def _save(model: Any, tokenizer: Any, path: Path, writes: bool) -> None:
    if os.path.isdir(name := model.config.name_or_path):
        model.config.name_or_path = name_of_folder(name)
    if hasattr(model, "adapter_record"):
        api.save(model, path)
    else:
        names = {parameter: key for key, parameter in reversed(model.state_dict(keep_vars=True).items())}
        state = {key: gathered(tensor.detach()).cpu() for tensor, key in names.items()}  # a tied weight once
        if writes:
            model.save_pretrained(path, state_dict=state, max_shard_size="1000GB")
    if writes:
        tokenizer.save_pretrained(path)


def _shown(evaluation: validating.Evaluation) -> str:
    tasks = evaluation["scores"].items()
    return "; ".join(
        f"{task}: " + ", ".join(f"{name} {value:.4g}" for name, value in own.items()) for task, own in tasks
    )


class _Run:
    """`record` grows as it goes, and is compared with that of the run which it resumes."""

    def __init__(self, settings: Settings, folder: Folder, resumed: Record | None, watcher: Watcher) -> None:
        self.folder, self.resumed, self.watcher = folder, resumed, watcher
        self.start = None if settings.from_adapter is None else Earlier(settings.from_adapter)
        settings = settings if self.start is None else self.start.completed(settings)
        if settings.method is not None:  # so that a slip in it shows before the files are read
            recipe_of(settings.method, len(settings.tasks))
        self.data = data = Data(settings, watcher.say, format_1=resumed is not None and resumed.get("began", 1) == 1)
        method = (DEFAULT_FOR_CHAT if data.kind == "chat" else DEFAULT) if settings.method is None else settings.method
        self.settings, self.recipe = dataclasses.replace(settings, method=method), recipe_of(method, len(data.tasks))
        if self.start is not None:
            self.start.hand_on_labels(data, watcher.say)
        data.complete(self.recipe, watcher.say)
        self.record: Record = {"began": FORMAT if resumed is None else resumed.get("began", 1)}
        self.record |= {"settings": dataclasses.asdict(self.settings), "data": data.digest()}
        self.record |= {"validation": digest_of(data.validation.values()), "eval": digest_of(data.eval.values())}

    def check_finished(self, earlier: Record) -> None:
        """Its record has the last names of its paths, and in format 1 no digest of what it was scored on."""
        named = self.record["settings"] if earlier["format"] == 1 else relative(self.record["settings"], None)
        resuming.check(earlier, self.record | {"settings": named}, self.folder)
        files_now, files_then = ([task["eval"] for task in own["tasks"]] for own in (named, earlier["settings"]))
        if earlier.get("eval", files_then) != (self.record["eval"] if "eval" in earlier else files_now):
            raise ValueError(f"the run in {self.folder.path} is finished, and was scored on other files; use evaluate")

    def _check_resumed(self) -> None:
        if self.resumed is not None:
            resuming.check(self.resumed, self.record, self.folder)

    def _rates(self, model: Any, rows: list[Any], base: float) -> rates.Rates:
        """A run goes on at the rates that it began with, whatever the rule is now."""
        if self.resumed is not None or self.settings.learning_rate:
            return (self.resumed or {}).get("learning_rates", {})
        found = [rates.learning_rates(model, map(without_labels, rows), base)]
        if dist.is_initialized():
            dist.broadcast_object_list(found)
        return found[0]

    def _has_diverged(self, losses: list[float], validation: validating.Validation) -> bool:
        """Raises instead, unless the best evaluation is from a time when all was well."""
        if self.monitor is None or (fault := self.monitor.fault(losses)) is None:
            return False
        message = f"the run diverged by step {len(losses):,}: {fault}. {divergence.advice(self.settings.learning_rate)}"
        if not validation.history or validation.best["step"] > len(losses) - 2 * divergence.INTERVAL:
            raise ValueError(message)
        self.record["diverged"] = len(losses)
        self.watcher.say(f"warning: {message}")
        return True

    def _check_last_step(self, losses: list[float]) -> None:
        if self.monitor is not None and (sign := self.monitor.last_sign(losses)):
            advice = divergence.advice(self.settings.learning_rate)
            self.watcher.say(f"warning: the run seems to have diverged by its last step: {sign}. {advice}")

    def _prepare(self) -> tuple[Loop, Stream, Any]:
        settings, recipe, data, run, say = self.settings, self.recipe, self.data, self.record, self.watcher.say
        self._check_resumed()
        dtype = settings.dtype or (self.resumed or {}).get("dtype") or default_dtype()
        arguments = arguments_for(settings, str(self.folder.path), recipe.trains_backbone)
        device = arguments.device if self.resumed is None or settings.noisytune else None  # noise reads the rows
        model, tokenizer, run["base"] = build_model(settings, recipe, data, dtype, self.start, device, say)
        stream = build_stream(settings, data, tokenizer, say)
        given = settings.learning_rate or (self.resumed or {}).get("learning_rate")
        rate, sizes = given or rates.base_rate(model, recipe.trains_backbone), api.explain(model)
        run |= {"steps": stream.steps, "learning_rate": rate, "dtype": dtype, "rows": [len(own) for own in data.train]}
        run["parameters"] = {"trained": sizes.trainable, "adapter": sizes.adapter, "all": sizes.total}
        run["config"] = digests.settings_of(data.config)
        run["tokens_digest"] = digests.of_tokens(tokenizer, stream.rows, data.kind == "chat")
        self._check_resumed()
        weights = losses.balanced(data.spec, data.train) if settings.class_weights else None
        parts, autocast = arguments.world_size * settings.accumulate, recipe.trains_backbone and dtype == "bfloat16"
        loop = Loop(losses.Loss(model, data.kind, parts, autocast, weights), arguments, settings)
        rows = stream.first_rows(_MEASURED, arguments.device)
        run["learning_rates"] = self._rates(model, rows, rate)
        loop.make_optimizer(rate, run["learning_rates"])
        self.monitor = None if settings.ignore_divergence else divergence.Monitor(loop.model, rows, data.spec.writes)
        if self.monitor is not None:
            self.monitor.sign = (self.resumed or {}).get("sign_of_divergence")
        labels = f", {len(data.spec.labels)} labels" * (data.kind in NAMED)
        say(
            f"{data.kind}, {sum(run['rows']):,} rows{labels}: {sizes.trainable:,} of {sizes.total:,} parameters train, "
            f"for {stream.steps:,} steps at {card.rates_of(run)}"
        )
        if self.resumed is not None:
            self.folder.check_checkpoint(state := files.read_tensors(self.folder.path, CHECKPOINT))
            loop.restore(state, self.resumed["losses"])
            say(f"resuming after step {len(loop.losses):,}")
        return loop, stream, tokenizer

    def train(self) -> None:
        """Leaves the model in the folder's `new_result`."""
        (loop, stream, tokenizer), settings, run, before = (
            self._prepare(),
            self.settings,
            self.record,
            self.resumed or {},
        )
        validation = validating.Validation(loop.model, self.data, tokenizer, before.get("evaluations", ()))
        every = settings.eval_steps or validating.interval(stream.steps, len(stream.rows) / settings.batch_size)
        started, writes = time.perf_counter() - before.get("seconds", 0), loop.arguments.process_index == 0

        def note() -> None:
            run.update(tokens=int(stream.tokens[: len(loop.losses)].sum()), seconds=time.perf_counter() - started)
            run.update(losses=loop.losses, evaluations=validation.history)

        def after_step(log: Callable[[dict[str, float]], None]) -> bool:
            done = len(loop.losses)
            if self.data.validation and (done % every == 0 or done == stream.steps):
                if (found := validation.evaluate(done)) is validation.best:
                    loop.keep_as_best()
                log(
                    {
                        f"eval_{f'{task}_' * (task != 'eval')}{k}": v
                        for task, own in found["scores"].items()
                        for k, v in own.items()
                    }
                )
                self.watcher.say(f"step {done:,}, {_shown(found)}")
            note()
            if self._has_diverged(loop.losses, validation):
                return True
            if done == stream.steps:
                self._check_last_step(loop.losses)
            if done % settings.save_steps == 0 or done == stream.steps or validation.has_run_out:
                state = loop.state()
                if writes:
                    self.folder.write_checkpoint(
                        run | {"sign_of_divergence": self.monitor and self.monitor.sign}, state
                    )
            self.watcher.step(done, stream.steps, loop.losses[-1], int(stream.tokens[done - 1]))
            return validation.has_run_out

        _wait()  # all have looked at the folder
        note()
        if not validation.has_run_out:
            with self.folder.writing():  # a reporter's files
                loop.run(stream, after_step)
        if validation.history:
            loop.return_to_best()
            run["best_step"] = validation.best["step"]
            stopped = f"stopped at step {len(loop.losses):,}, out of patience; " * validation.has_run_out
            stopped *= len(loop.losses) < stream.steps
            self.watcher.say(f"{stopped}kept the best, step {run['best_step']:,}")
        if self.data.kind == "regression":
            scaling.fold(loop.model.model, self.data.spec)
        with self.folder.writing():
            _save(loop.model.model, tokenizer, self.folder.new_result, writes)
        _wait()

    def finish(self) -> None:
        """What is scored is what was saved: on the held-out file, or else on the rows that were split off."""
        data, run, held = self.data, self.record, self.data.validation | self.data.eval
        predictor, run["metrics"] = (
            Predictor(self.folder.new_result, data.spec, dtype=run["dtype"]) if held else None,
            {},
        )
        for task, examples in sorted(held.items()) if predictor else ():
            source = self.settings.tasks[task]
            assert predictor is not None
            run["metrics"][source.name or "eval"] = scored(
                predictor, task, examples, source.eval or source.train, self.watcher.say
            )[0]
        del run["config"]
        with self.folder.writing():
            card.write(self.folder.new_result, data.spec, run)
        self.folder.finish(data.spec, run)


def _run(settings: Settings, folder: Folder, resume: bool, is_first: bool, watcher: Watcher) -> Record:
    if resume and folder.has(CHECKPOINT):
        folder.check_checkpoint()
    run = _Run(settings, folder, earlier := folder.earlier() if resume else None, watcher)
    if earlier is not None and not folder.has(CHECKPOINT):
        run.check_finished(earlier)
        watcher.say(f"the run in {folder.path} is finished already")
        return earlier
    if resume and earlier is None:
        watcher.say(f"{folder.path} has no checkpoint, so the run starts from its first step")
    run.train()
    if is_first:
        run.finish()
    return run.record


def train(
    settings: Settings,
    out: str | os.PathLike[str],
    *,
    resume: bool = False,
    overwrite: bool = False,
    watcher: Watcher | None = None,
) -> Record:
    """What `peft-kernels train` does. Returns the run's record, which in the first process has the `metrics`."""
    if resume and overwrite:
        raise ValueError("resume and overwrite contradict each other; give one of them")
    folder, is_first = Folder(Path(out)), os.environ.get("RANK", "0") == "0"
    watcher = watcher if watcher is not None and is_first else Watcher()
    for name, path in ("model", settings.model), ("vocab", settings.vocab), ("adapter", settings.from_adapter):
        if isinstance(path, str) and path and os.path.realpath(path) == os.path.realpath(out):
            raise ValueError(f"{out} is the {name} that the run starts from, and would be lost; name another folder")
    with folder.claimed() if is_first else contextlib.nullcontext():
        folder.check_free(resume, overwrite)
        return _run(settings, folder, resume, is_first, watcher)
