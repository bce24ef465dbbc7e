"""A tiny random model of any architecture in transformers, and what `fuse` and `adapt` make of it.

`python -m harness.architectures`, run in tests/, sweeps them all, and writes the table in docs/models.md.
"""

import contextlib
import copy
import re
import tempfile
import warnings
from pathlib import Path

import peft
import torch
import transformers as hf
from transformers.models.auto import modeling_auto

import peft_kernels as pk
from harness.families import assert_alike, results, stirred
from harness.state import snapshot, trainable
from peft_kernels.models.adapt import Plan

PAGE = Path(__file__).resolve().parents[2] / "docs" / "models.md"
WORDS, LENGTHS, MOST_PARAMETERS = 90, (21, 3, 10, 6), 6_000_000
_SHRUNK = {  # by the pattern of a setting's name; the first that matches counts
    r".*vocab_size.*": WORDS,
    r"(moe|shared_expert|shared)_intermediate_size|expert_ffn_hidden_size": 24,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|[dn]_inner|hidden_dim": 80,
    r"qk_.ope_head_dim|rotary_dim": 8,
    r"(v_)?head_dim|d_kv|d_head|.*_lora_rank|hidden_size_per_layer_input": 16,
    r"(pooler_)?hidden_size|d_model|n_embd|dim|(word_)?emb(ed)?(_proj)?_dim|.*embedding_size|lru_width": 64,
    r"(num_|encoder_|decoder_)?attention_heads|(n|num)_heads?|num_key_value_heads": 4,
    r"(num|num_local|n_routed|moe_num)_experts": 4,
    r"num_experts_per_tok|moe_k": 2,
    r"(num|num_hidden|n|encoder|decoder|num_decoder|num_encoder)_layers|n_layer": 3,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"num_kv_shared_layers": 0,
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 2}
_NOISE = r".*(drop|jitter|mask_time_prob|mask_feature_prob).*"
TASKS = {
    "text generation": hf.AutoModelForCausalLM,
    "text encoder": hf.AutoModelForSequenceClassification,
    "text to text": hf.AutoModelForSeq2SeqLM,
    "images": hf.AutoModelForImageClassification,
    "sound": hf.AutoModelForAudioClassification,
}
METHODS = {
    "LoRA": pk.LoRA(4, site="all"),
    "Prefix": pk.Prefix(3, None),
    "Adapters": pk.ParallelAdapter(4, 2.0),
    "HyperGrid": pk.HyperGrid("LG", 2, 2, tasks=2, train_backbone=False),
    "Prompt": pk.Prompt(2),
}
_OTHERS = pk.Pfeiffer(4), pk.SequentialAdapter(4, "attention"), pk.ParallelAdapter(4, site="attention"), pk.BitFit()


def candidates():
    """Each model type under one task."""
    masked = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    names = {
        "text to text": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        "text encoder": [
            name for name in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES if name in masked
        ],
        "text generation": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        "images": ("beit", "clip", "convnext", "data2vec-vision", "deit", "dinov2", "ijepa", "siglip", "swin", "vit"),
        "sound": ("audio-spectrogram-transformer", "data2vec-audio", "hubert", "wav2vec2", "wavlm"),
    }
    return {name: task for task, some in reversed(names.items()) for name in some}


def small_settings(model_type):
    defaults, settings = hf.AutoConfig.for_model(model_type).to_dict(), {}
    for name, value in defaults.items():
        if type(value) is int and (sizes := [size for form, size in _SHRUNK.items() if re.fullmatch(form, name)]):
            settings[name] = sizes[0]
        elif type(value) is float and re.fullmatch(_NOISE, name):
            settings[name] = 0.0
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    elif (defaults.get("num_key_value_heads") or 1e9) < defaults.get("num_attention_heads", 0):
        settings["num_key_value_heads"] = 2
    if "patch_size" in defaults and "image_size" in defaults:
        settings |= {"image_size": 32, "patch_size": 4} | ({"window_size": 2} if "window_size" in defaults else {})
    if "depths" in defaults:
        settings |= {"depths": [1, 2], "num_heads": [2, 2], "hidden_sizes": [16, 32], "num_stages": 2}
        settings.pop("hidden_size", None)
    if "conv_dim" in defaults:
        settings |= {"conv_dim": [8] * len(defaults["conv_dim"]), "num_conv_pos_embedding_groups": 2}
    if "frequency_stride" in defaults:
        settings |= {"max_length": 36, "num_mel_bins": 26}
    if "vision_config" in defaults and model_type in ("clip", "siglip"):
        settings["vision_config"] = small_settings(f"{model_type}_vision_model")
    return settings | {name: token for name, token in _TOKENS.items() if name in defaults}


def tiny(model_type, task=None, **options):
    """Without dropout."""
    auto = TASKS[task or candidates()[model_type]]
    config = hf.AutoConfig.for_model(model_type, **small_settings(model_type) | options)
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError(f"{model_type} does not get small")
    torch.manual_seed(0)
    return auto.from_config(config).float()


def inputs_for(model, lengths=LENGTHS, left=False):
    rows, classes = len(lengths), {"labels": torch.arange(len(lengths)) % 2}
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(rows, 3, 32, 32)} | classes
    if model.main_input_name == "input_values":
        return {
            "input_values": torch.randn(rows, *(36, 26) if hasattr(model.config, "num_mel_bins") else [2000])
        } | classes
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, WORDS, real.shape).scatter(1, torch.tensor(lengths)[:, None] - 1, 2) * real
    labels = ids.masked_fill(~real, -100)
    if left:
        labels[:, 0] = -100
        ids, real, labels = (torch.stack(list(map(torch.roll, t, [-n for n in lengths]))) for t in (ids, real, labels))
    return {"input_ids": ids, "attention_mask": real.long()} | ({"labels": labels} if model.can_generate() else classes)


def under_peft(model):
    return stirred(peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")))


def _seeded(model, inputs):
    torch.manual_seed(5)
    return results(model, inputs)


def _agree(ours, theirs, inputs):
    assert_alike(_seeded(ours, inputs), _seeded(theirs, inputs), share=1e-3)


def works_under_peft(model_type, task):
    """Shrinking leaves some architectures large or broken."""
    try:
        model = under_peft(base := tiny(model_type, task)).eval()
        first, second = (_seeded(model, inputs) for inputs in [inputs_for(base)] * 2)
        assert_alike(first, second)
    except Exception:
        return False
    return True


def _check_fuse(base):
    """Returns how the padding is removed."""
    plain = under_peft(copy.deepcopy(base)).eval()
    fused, how = pk.fuse(copy.deepcopy(plain)), "kept"
    _agree(fused, plain, inputs := inputs_for(base))
    if "ran packed" in (report := " ".join(pk.explain(fused).last_call)):
        how = "modules" if "module by module" in report else "layers"
        if base.can_generate() and not base.config.is_encoder_decoder:
            _agree(fused, plain, inputs_for(base, left=True))
    if base.supports_gradient_checkpointing:
        try:
            for model in (plain, fused):
                model.train().gradient_checkpointing_enable()
            assert_alike(_seeded(plain, inputs), results(plain, inputs))
        except Exception:  # its own training fails, or draws noise that no setting turns off
            return how
        _agree(fused, plain, inputs)
    return how if "attention_mask" in inputs else "none"


def _takes(model, *methods):
    before = snapshot(model)
    try:
        Plan(model, methods, "default", blank=True)
    except ValueError:
        assert snapshot(model) == before
        return False
    return True


def _padded(inputs, more):
    filling = {"input_ids": 0, "attention_mask": 0} | ({"labels": -100} if inputs["labels"].dim() > 1 else {})
    return inputs | {name: torch.nn.functional.pad(inputs[name], (0, more), value=n) for name, n in filling.items()}


def _check_adapt(base, methods, ignores_padding):
    """It trains, gives the same with any amount of padding, and opens again."""
    model, inputs = stirred(pk.adapt(copy.deepcopy(base), *methods)).eval(), inputs_for(base)
    if any(isinstance(method, pk.HyperGrid) for method in methods):
        inputs["task_ids"] = torch.arange(len(LENGTHS)) % 2
    found = _seeded(model, inputs)
    added = [found[name] for name in trainable(model) if ".default." in name]
    assert sum(grad is not None and bool(grad.any()) for grad in added) > 0.8 * len(added)
    if ignores_padding:
        torch.testing.assert_close(*(model(**_padded(inputs, more)).loss for more in (1, 9)), rtol=1e-5, atol=0)
    with tempfile.TemporaryDirectory() as folder:
        pk.save(model, folder)
        loaded = pk.load(copy.deepcopy(base), folder, unpad=False).eval()
    with pk.use_backend("reference"):
        assert_alike(found, _seeded(loaded, inputs), share=1e-3)


def _check_lora(base):
    """Merged, it is the model's own code on other weights."""
    model, inputs = stirred(pk.adapt(copy.deepcopy(base), METHODS["LoRA"])).eval(), inputs_for(base)
    loss = model(**inputs).loss
    torch.testing.assert_close(loss, pk.merge(model)(**inputs).loss, rtol=1e-4, atol=0)


def row(model_type, task):
    """Raises where anything is wrong."""
    base = tiny(model_type, task).eval()
    padding, takes = _check_fuse(base), {name: _takes(base, method) for name, method in METHODS.items()}
    if takes["LoRA"]:
        _check_lora(base)
    methods = [method for name, method in METHODS.items() if takes[name]]
    for method in _OTHERS if methods else ():
        methods += [method] * _takes(base, *methods, method)
    if methods:
        _check_adapt(base, methods, padding in ("layers", "modules"))
    return [f"`{model_type}`", task, padding, *("yes" if taken else "no" for taken in takes.values())]


def table():
    """The rows of the manual's table, by model type."""
    lines = (line for line in PAGE.read_text(encoding="utf-8").splitlines() if re.match(r"\| `[\w-]+` \| ", line))
    rows = (line.strip("| ").split(" | ") for line in lines)
    return {cells[0].strip("`"): cells for cells in rows if cells[1] in TASKS}


def write_table(rows):
    header = ["Model type", "Kind", "Padding", *METHODS]
    lines = (f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
    text = PAGE.read_text(encoding="utf-8").partition("| Model type |")[0]
    PAGE.write_text(text + "\n".join(lines) + "\n", encoding="utf-8")


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    with quietly():
        write_table([row(*pair) for pair in sorted(candidates().items()) if works_under_peft(*pair)])
