"""Mixing tasks, scoring them and drawing their gates, on tiny models with a tokenizer of a few words."""

import collections

import pytest
import tokenizers
import torch
import transformers as hf
from harness import families

import peft_kernels as pk
from peft_kernels.training import Task, TaskMixture, check_prefixes, mixing_rates, plot_gates, score_tasks, task_gates

pytestmark = pytest.mark.oldest
WORDS = ["<s>", "<pad>", "</s>", "?", "same", "other", "too", "a", "b"]


@pytest.fixture(scope="module")
def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def opposed(a="a", b="b", prefixes=("same ", "other ")):
    """Two tasks that want opposite answers to the same texts."""
    return [Task("same", prefixes[0], [("a", a), ("b too", b)]), Task("other", prefixes[1], [("a", b), ("b too", a)])]


def test_rates_are_proportional_and_even_out_with_temperature():
    tasks = [Task(str(n), "", [("a", "a")] * n) for n in (900, 100)]
    assert mixing_rates(tasks) == pytest.approx({"900": 0.9, "100": 0.1})
    assert mixing_rates(tasks, 2.0) == pytest.approx({"900": 0.75, "100": 0.25})
    with pytest.raises(ValueError, match="temperature is 0; it must be positive"):
        mixing_rates(tasks, 0)


def test_a_mixture_holds_each_tasks_share_and_repeats_no_example_early(tokenizer):
    tasks = [Task(name, f"{name} ", [("a", "b")] * n) for name, n in (("same", 90), ("other", 10))]
    first, again, other = (
        TaskMixture(families.base("t5"), tokenizer, tasks, temperature=2, size=80, seed=seed) for seed in (0, 0, 1)
    )
    assert first.draws == again.draws != other.draws
    counts = collections.Counter(first.draws)
    assert collections.Counter((task, count) for (task, _), count in counts.items()) == {(0, 1): 60, (1, 2): 10}
    assert {tuple(row["input_ids"]) for row in first} == {(4, 7, 2), (5, 7, 2)}
    assert len(set(TaskMixture(families.base("t5"), tokenizer, tasks, temperature=2).draws)) == 100
    with pytest.raises(ValueError, match="leaves the task 'other' no row"):
        TaskMixture(families.base("t5"), tokenizer, tasks, size=3)


@pytest.mark.parametrize(
    ("prefixes", "message"),
    [(("same a ", "same b "), "'same a ' and 'same b ' both start with the token 'same'"), (("a ", " "), "no prefix")],
)
def test_prefixes_need_first_tokens_of_their_own(tokenizer, prefixes, message):
    check_prefixes(opposed(), tokenizer)
    with pytest.raises(ValueError, match=message):
        TaskMixture(families.base("t5"), tokenizer, opposed(prefixes=prefixes))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [Task("x", "a ", [])], "'x' has no examples"),
        (lambda: [Task("x", "a ", ["ab"])], r"example 0 of the task 'x' is 'ab'; it must be \(text, target\)"),
        (lambda: opposed() * 2, "two tasks are named 'same'"),
        (lambda: opposed(0, 1), "is 0; T5ForConditionalGeneration needs text"),
    ],
)
def test_bad_tasks(tokenizer, make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TaskMixture(families.base("t5"), tokenizer, make())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "count", "tasks"),
    [("t5", None, opposed()), ("llama", 2, opposed(prefixes=("", ""))), ("bert", 2, opposed(0, 1, ("", "")))],
)
def test_the_trainer_co_trains_tasks_that_contradict_each_other(tokenizer, tmp_path, family, count, tasks):
    """Without prefixes, only the gates can tell the tasks apart."""
    model = pk.adapt(families.base(family), pk.HyperGrid("LG", 4, 6, tasks=count))
    assert sum(score_tasks(model, tokenizer, tasks).values()) < 2
    mixture = TaskMixture(model, tokenizer, tasks, size=16)
    arguments = hf.TrainingArguments(
        tmp_path, per_device_train_batch_size=16, max_steps=100, learning_rate=1e-2, remove_unused_columns=False,
        use_cpu=True, save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    hf.Trainer(model, arguments, data_collator=mixture.collate, train_dataset=mixture).train()
    assert score_tasks(model, tokenizer, tasks) == {"same": 1, "other": 1}
    assert model.training
    in_order = {"other": lambda predictions, targets: 7 * (predictions == [tasks[1].examples[0][1], targets[1]])}
    assert score_tasks(model, tokenizer, tasks, metrics=in_order, batch_size=1) == {"same": 1, "other": 7}

    gates = task_gates(model, tokenizer, tasks)
    assert len(gates["same"]) == (4 if family == "t5" else 2)
    assert max((gates["same"][path] - gate).abs().max() for path, gate in gates["other"].items()) > 0.05
    if count:
        path, gate = next(iter(gates["other"].items()))
        network = model.get_submodule(path).hypergrid["default"]
        torch.testing.assert_close(gate, network(network.task_inputs.weight[1:])[0])
    figure = plot_gates(gates, tmp_path / "gates.png")
    assert (figure.axes[1].images[0].get_array() == next(iter(gates["other"].values())).numpy()).all()
    assert (tmp_path / "gates.png").read_bytes().startswith(b"\x89PNG")
