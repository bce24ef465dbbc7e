def writes(spec):
    return not spec.labels


def usage(spec):
    return "USAGE"


def generation_config(p):
    from transformers import GenerationConfig

    own, t = p.model.generation_config, p.codecs[0].tokenizer
    return GenerationConfig(
        decoder_start_token_id=own.decoder_start_token_id,
        bos_token_id=own.bos_token_id,
        eos_token_id=t.eos_token_id,
        pad_token_id=t.pad_token_id,
        max_new_tokens=p.spec.max_new_tokens,
    )


from peft_kernels.training import spec, card, predicting

if not hasattr(spec.Spec, "writes"):
    spec.Spec.writes = property(writes)
    spec.Spec.quantize = None
    spec.TaskSpec.offset = 0.0
    card.usage = usage
    predicting.Predictor.generation_config = generation_config
