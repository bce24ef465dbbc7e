"""A tiny tokenizer, words that it lacks, and vectors for both."""

import tokenizers
import torch
import transformers as hf

from peft_kernels.prepare import WordVectors

OLD = ["<s>", "<pad>", "</s>", "<unk>", *"abcdefgh", *(f"##{c}" for c in "abcdefgh"), *(f"w{i}" for i in range(27))]
NEW = ["abc", "badge", "cafe", "faced", "de"]  # 47 old ids and 50 rows: three fill the table, and two lengthen it


def tokenizer():
    own = tokenizers.Tokenizer(tokenizers.models.WordPiece({t: i for i, t in enumerate(OLD)}, unk_token="<unk>"))
    own.pre_tokenizer, own.decoder = tokenizers.pre_tokenizers.BertPreTokenizer(), tokenizers.decoders.WordPiece()
    return hf.PreTrainedTokenizerFast(tokenizer_object=own, unk_token="<unk>", pad_token="<pad>", eos_token="</s>")


def vectors():
    words = [*NEW, *OLD[4:12], *OLD[20:], "two words"]
    return WordVectors(words, torch.randn(len(words), 4, generator=torch.Generator().manual_seed(0)).numpy())


def table(model):
    return model.get_input_embeddings().weight.detach()
