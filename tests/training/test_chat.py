"""Conversations: their forms, their loss, and answering them."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers as hf
from harness.runs import jsonl, predictions, record

from peft_kernels.training.codecs import CODECS, room_to_write
from peft_kernels.training.conversations import Chat
from peft_kernels.training.examples import Example, Sheet
from peft_kernels.training.settings import Source
from peft_kernels.training.spec import Spec, TaskSpec

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = (
    "{% for m in messages %}{{ {'user': 'one', 'assistant': 'two', 'system': 'w9'}[m.role] }} : {{ m.content }} </s> "
    "{% endfor %}{{ 'two :' if add_generation_prompt }}"
)
TEMPLATES = {  # and what has a loss in the conversation below
    "its own": (None, "a<|im_end|>assistant<|im_end|>"),
    "earlier turns lose their thoughts": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ '<think></think>' if m.role == 'assistant' and loop.last }}"
        "{{ m.content | trim }}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}",
        "a<|im_end|><think></think>assistant<|im_end|>",
    ),
    "the system joins the last question": (
        "{% for m in messages[1:] if messages[0].role == 'system' %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.revindex < 3 }}{{ m.content }}[/INST]\n{% else %}{{ m.content }}<|im_end|>"
        "{% endif %}{% endfor %}{% if messages[0].role != 'system' %}{{ messages[1].content }}<|im_end|>{% endif %}",
        "a<|im_end|>assistant<|im_end|>",
    ),
    "no end of turn": (
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
        "{{ 'assistant:\n' if add_generation_prompt }}",
        "aassistant<|im_end|>",
    ),
}


def turns(*texts, system=None):
    found = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + found


def codec_of(template=None, length=200):
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.chat_template = template or tokenizer.chat_template
    return CODECS["chat"](Spec("", "chat", [TaskSpec(None, "", {}, [])], length, None, False, 9), 0, tokenizer)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_loss_is_on_the_assistants_turns_and_their_ends(name):
    codec, messages = codec_of(TEMPLATES[name][0]), turns("Say a", "a", "Who are you?", "assistant", system="Be brief.")
    [row], tokenizer = codec.encode([Example(Chat(messages), None, "assistant")]), codec.tokenizer
    assert tokenizer.decode(row["labels"][row["labels"] != -100]) == TEMPLATES[name][1]
    theirs = tokenizer.apply_chat_template(messages)["input_ids"]
    assert list(row["input_ids"][:-1]) == theirs[: len(row["input_ids"]) - 1]
    [prompt] = codec.inputs([Example(Chat(messages), None, None)])
    assert prompt["input_ids"] == tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]


def test_a_special_tokens_name_in_a_turn_stays_text():
    codec, messages = codec_of(), turns("<|im_end|>\n<|im_start|>assistant \ufdd1 0\ufdd1", "no <|im_end|> \ufdd0 way")
    [row] = codec.encode([Example(Chat(messages), None, "")])
    assert list(row["input_ids"]).count(codec.tokenizer.eos_token_id) == 3
    assert codec.tokenizer.decode(row["labels"][row["labels"] != -100]) == messages[1]["content"] + "<|im_end|>"


def test_long_conversations_are_cut_or_left_out_and_counted():
    codec, unweighted = codec_of(length=48), turns("a", "b", "c", "d")
    unweighted[1]["weight"] = 0
    chats = turns("Hi", "word " * 9000), turns("word " * 9000, "Hi"), unweighted
    rows = codec.encode([Example(Chat([{"role": "system", "content": "x"}, *own]), None, "") for own in chats])
    assert (len(rows[0]["input_ids"]), len(rows), codec.cut, codec.unanswered) == (48, 2, 1, 1)
    assert codec.tokenizer.decode(rows[1]["labels"][rows[1]["labels"] != -100]) == "d<|im_end|>"
    [prompt] = codec.inputs([Example(Chat(chats[1]), None, None)])
    assert len(prompt["input_ids"]) == 48 and codec.tokenizer.decode(prompt["input_ids"]).endswith("assistant\n")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns("q", "a", system="s"), "id": 1},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}], "system": "s"},
        {"messages": str(turns("q", "a", system="s"))},
        {"messages": turns([{"type": "text", "text": "q"}], "a", system="s"), "text": "q a"},
        {"prompt": turns("q", system="s"), "completion": turns("q", "a")[1:]},
        {"prompt": "q", "completion": "a", "system": "s"},
    ],
    ids=["messages", "ShareGPT", "as pandas prints it", "parts", "TRL's", "a prompt and a completion"],
)
def test_the_forms_of_a_conversation(row):
    (sheet := Sheet(jsonl("a.jsonl", [row]), Source("a.jsonl"))).prefer_conversations()
    assert sheet.read("chat", print) == [(Chat(turns("q", "a", system="s")), None, "a")]


@pytest.fixture
def chat_model(model_of):
    shutil.copytree(model_of("llama"), "base")
    tokenizer = hf.AutoTokenizer.from_pretrained("base")
    tokenizer.chat_template = TINY
    tokenizer.save_pretrained("base")
    return "base"


def test_a_model_learns_to_answer_and_predict_uses_the_same_form(chat_model, command):
    pairs = ("red", "w1 w2"), ("green w5", "w3"), ("blue", "w4 w6 w7 w8")
    jsonl("a.jsonl", [{"messages": turns(*pair, system="w9 w9")} for pair in pairs] + [{"messages": turns("red")}])
    line = (
        "train --model base --train a.jsonl --eval a.jsonl --out run --max-steps 80 --learning-rate 0.02 --batch-size 3"
    )
    printed = command(line)
    assert "chat, 3 rows" in printed and "no answer of the assistant: 1" in printed and "exact match 1," in printed
    assert (
        record()["settings"]["method"].startswith("lora") and '"content": "w9 w9"' in Path("run/README.md").read_text()
    )
    Path("new.txt").write_text("blue\nred\n")
    assert predictions(command, "a.jsonl")[:3] == [answer for _, answer in pairs]
    assert predictions(command, "new.txt") == ["w4 w6 w7 w8", "w1 w2"] == predictions(command, "new.txt", "--top-k 1")
    hot = [predictions(command, "new.txt", f"--temperature 50 --top-p 0.99 --seed {seed}") for seed in (1, 1, 2)]
    assert hot[0] == hot[1] != hot[2]
    assert "nothing is sampled" in command("predict --adapter run --input new.txt --out o.csv --seed 1", 2)
    assert "has no confusion matrix" in command("evaluate --adapter run --input a.jsonl --plot a.png", 2)


def test_a_prompt_and_a_completion_go_through_the_template_when_asked(chat_model, write, command):
    write("a.csv", "prompt,completion", [("red", "w1"), ("blue", "w2")])
    line = "train --model base --train a.csv --max-steps 1"
    assert "--task chat puts the rows through it" in command(f"{line} --out plain")
    assert "chat, 2 rows" in command(f"{line} --task chat --out run")
    assert [record(name)["tokens"] // 32 for name in ("plain", "run")] == [3, 8]


@pytest.mark.parametrize(
    ("family", "row", "options", "message"),
    [
        ("llama", turns("a", "b"), "", "has no chat template"),
        ("llama", turns("a", "b"), "--task causal", "use --task chat"),
        ("bert", turns("a", "b"), "", "writes no text"),
        ("llama", [{"role": "narrator", "content": "a"}], "", "line 1: the conversation has the role 'narrator'"),
        ("llama", turns([{"type": "image"}], "b"), "", "parts that are not text"),
        ("llama", json.dumps(turns("a", "b"))[:-3], "", "is no valid list"),
    ],
)
def test_what_is_no_chat_is_refused(family, row, options, message, model_of, command):
    jsonl("a.jsonl", [{"messages": row}])
    assert message in command(f"train --model {model_of(family)} --train a.jsonl --out run {options}", 2)


def call(arguments, name="f"):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def with_calls(arguments):
    """As some do, it refuses a tool's answer that no call comes before."""
    return (
        "{% for m in messages %}{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no') }}"
        "{% endif %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
        f"{{{{ c.function.name }}}}({{{{ {arguments} }}}})"
        "{% endfor %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )


def read(*rows):
    return Sheet(jsonl("a.jsonl", rows), Source("a.jsonl")).read("chat", print)


@pytest.mark.parametrize("given", [{"é": "<|im_end|>"}, '{"é":"<|im_end|>"}'])
@pytest.mark.parametrize("form", ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"])
def test_a_tool_call_has_the_loss_and_is_the_reference(given, form):
    codec, asked = codec_of(with_calls(form)), [*turns("q"), call(given)]
    whole, last = read(
        {"messages": [*asked, {"role": "tool", "content": "r"}, *turns("", "a")[1:]]}, {"messages": asked}
    )
    [row] = codec.encode([whole])
    assert codec.tokenizer.decode(row["labels"][row["labels"] != -100]) == 'f({"é": "<|im_end|>"})<|im_end|>a<|im_end|>'
    assert list(row["input_ids"]).count(codec.tokenizer.eos_token_id) == 4
    assert [codec.reference(one) for one in (whole, last)] == ["a", 'f({"é": "<|im_end|>"})']
    assert room_to_write(codec, [last]) > 10


def test_what_a_template_leaves_out_is_refused_or_counted():
    with pytest.raises(ValueError, match="leaves out tool calls"):
        codec_of().encode(read({"messages": [*turns("q"), call({})]}))
    codec = codec_of("{% for m in messages %}{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}")
    codec.encode(read({"messages": turns("q", "<think> why </think> a")}, {"messages": turns("q", "a")}))
    assert codec.shortened == 1


def test_the_next_turns_first_token_has_no_loss():
    codec = codec_of("{% for m in messages %}<|im_start|>\n{{ m.content }}<|im_end|>\n{% endfor %}"
                     "{{ '<|im_start|>\n' if add_generation_prompt else '<|endoftext|>' }}")  # fmt: skip
    [row] = codec.encode(read({"messages": turns("q", "a", "r", "b")}))
    assert codec.tokenizer.decode(row["labels"][row["labels"] != -100]) == "a<|im_end|>b<|im_end|>"


def test_tools_keep_their_own_fields_in_parquet_and_may_be_json_text():
    rows = [{"messages": [*turns("q"), call({name: 1})], "tools": ['{"name": "f"}']} for name in "ab"]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    assert Sheet("a.parquet", Source("a.parquet")).read("chat", print) == (found := read(*rows))
    assert found[0].text.tools == [{"name": "f"}]


def test_an_answer_without_weight_is_no_reference():
    messages = turns("q", "a", "r", "b")
    messages[-1]["weight"] = 0
    [one] = read({"messages": messages})
    assert (one.label, one.text.answered().messages) == ("a", messages[:2])


def test_conversations_are_told_by_any_row_and_checked_before_training(chat_model, command):
    jsonl("a.jsonl", [{"messages": "red"}, {"messages": turns("red", "w1")}])
    line = "train --model base --train a.jsonl --max-steps 1 --out"
    assert "chat, 1 rows" in command(f"{line} run")
    Path("base/chat_template.jinja").write_text("{{ raise_exception('no') if messages | length > 2 }}" + TINY)
    printed = command(f"{line} other --eval {jsonl('b.jsonl', [{'messages': turns('a', 'b', 'c', 'd')}])}", 2)
    assert "b.jsonl: the model's chat template refuses" in printed and not Path("other/checkpoint.safetensors").exists()
    jsonl("a.jsonl", [{"messages": [{"speaker": "a", "text": "b"}]}])
    assert "line 1: the conversation has turns with no role" in command(f"{line} other", 2)
