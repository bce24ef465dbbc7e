"""Small tokenizers with the steps of Llama 2's, Mistral's and Gemma's, whose merges also cross spaces."""

import json

import transformers as hf
from tokenizers import Tokenizer, models, normalizers, trainers

KINDS = {"llama": "llama", "legacy-llama": "llama", "mistral": "mistral", "gemma": "gemma"}  # with their model types
UNREACHED = ["<unused0>", "▁<unused0>", "<<unused0>"]


def build(kind, texts, size):
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, max_token_length=6, show_progress=False))
    trained = json.loads(backend.to_str())["model"]
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"] if kind == "gemma" else ["<unk>", "<s>", "</s>"]
    entries = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *UNREACHED, *trained["vocab"]]
    parts = {"vocab": {entry: i for i, entry in enumerate(entries)}, "merges": list(map(tuple, trained["merges"]))}
    if kind == "gemma":
        return hf.GemmaTokenizer(**parts, add_bos_token=True)
    tokenizer = hf.LlamaTokenizer(**parts, add_bos_token=True, legacy=kind != "mistral", pad_token="<unk>")
    if kind != "legacy-llama":
        return tokenizer
    backend = tokenizer.backend_tokenizer  # as in the tokenizer.json that Llama 2 was published with
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.special_tokens_map)
