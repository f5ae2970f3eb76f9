"""Tiny models with random weights, saved as publishers save theirs."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<s>", "</s>", "<image>", "<|user|>", "<|bot|>"]
VOCABULARY = 256 + len(SPECIAL)
CHAT = "<s><|user|>{{ messages[0]['content'] }}</s>{% if add_generation_prompt %}<|bot|>{% endif %}"
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
SHAPE = COMMON | {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
OPT = COMMON | {"hidden_size": 32, "ffn_dim": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
ALTERNATING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 7.0], "rope_theta": 1e4}

CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SHAPE),
    "llama-wide": lambda: hf.LlamaConfig(**SHAPE, head_dim=64),
    "llama-yarn": lambda: hf.LlamaConfig(**SHAPE, rope_parameters={"rope_type": "yarn", "factor": 4.0}),
    "qwen2": lambda: hf.Qwen2Config(**SHAPE, **ALTERNATING, use_sliding_window=True),
    "qwen3": lambda: hf.Qwen3Config(**SHAPE, head_dim=16),
    "mistral": lambda: hf.MistralConfig(**SHAPE, sliding_window=11),
    "gemma3": lambda: hf.Gemma3TextConfig(**SHAPE, **ALTERNATING, head_dim=16, final_logit_softcapping=3.0),
    "phi3": lambda: hf.Phi3Config(**SHAPE, sliding_window=13),
    "phi3-longrope": lambda: hf.Phi3Config(
        **SHAPE, original_max_position_embeddings=16, rope_parameters=LONGROPE | {"partial_rotary_factor": 0.5}
    ),
    "gpt2": lambda: hf.GPT2Config(**COMMON, n_embd=32, n_layer=2, n_head=4, scale_attn_by_inverse_layer_idx=True),
    "opt": lambda: hf.OPTConfig(**OPT, word_embed_proj_dim=32),
    "opt-350m": lambda: hf.OPTConfig(**OPT, word_embed_proj_dim=16, do_layer_norm_before=False),
}
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION_CHAT = (
    "<|user|>{% for part in messages[0]['content'] %}{{ '<image>' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %}<|bot|>"
)


def byte_tokenizer(extra=(), **settings):
    names = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *extra]
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens([*SPECIAL, *extra])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", **settings)


def scramble(model):
    """Default initialisation leaves attention flat, norms at one and biases at zero, which would hide faults."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn(weight.shape, generator=generator) * 0.2)
    return model.eval()


def save(name, folder):
    torch.manual_seed(0)
    if name in ("llava", "chameleon"):
        model, processor = llava() if name == "llava" else chameleon()
    else:
        model = hf.AutoModelForCausalLM.from_config(CONFIGS[name]())
        processor = byte_tokenizer(chat_template=CHAT if name.startswith("llama") else None)
    scramble(model).save_pretrained(folder)
    processor.save_pretrained(folder)


def llava():
    tower = hf.CLIPVisionConfig(**TOWER, image_size=32, patch_size=8)
    config = hf.LlavaConfig(vision_config=tower, text_config=hf.LlamaConfig(**SHAPE), image_token_index=2)
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}),
        byte_tokenizer(),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=VISION_CHAT,
    )
    return hf.LlavaForConditionalGeneration(config), processor


def chameleon():
    codes = [f"IMGIMG{''.join(chr(65 + int(digit)) for digit in str(code))}Z" for code in range(12)]
    tokenizer = byte_tokenizer(["<racm3:break>", "<eoss>", "<sep>", *codes], sep_token="<sep>")
    vq = {"embed_dim": 8, "num_embeddings": 12, "latent_channels": 8, "base_channels": 32, "resolution": 8}
    config = hf.ChameleonConfig(
        **SHAPE | {"vocab_size": len(tokenizer), "num_key_value_heads": 6},
        vocabulary_map=tokenizer.get_vocab(),
        vq_config=vq | {"channel_multiplier": [1, 1], "num_res_blocks": 1},
    )
    pictures = hf.ChameleonImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    return hf.ChameleonForConditionalGeneration(config), hf.ChameleonProcessor(pictures, tokenizer, image_seq_length=16)
