"""Tiny models with random weights, saved as publishers save theirs."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvdemo.models.vision import for_pictures

SPECIAL = ["<s>", "</s>", "<image>", "<|user|>", "<|bot|>"]
VOCABULARY = 256 + len(SPECIAL)
CHAT = (
    "<s>{% for m in messages %}{{ {'system': '', 'user': '<|user|>', 'assistant': '<|bot|>'}[m.role] }}"
    "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
)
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

NATIVE = {
    "llama": lambda: hf.LlamaConfig(**SHAPE),
    "llama-wide": lambda: hf.LlamaConfig(**SHAPE, head_dim=64),
    "llama-64": lambda: hf.LlamaConfig(**SHAPE | {"hidden_size": 64, "num_attention_heads": 4}),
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
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"kv_lora_rank": 20, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 10}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
FOUR_LAYERS = SHAPE | {"num_hidden_layers": 4}
# Families that only the general backend runs.
GENERAL = {
    "gpt_neox": lambda: hf.GPTNeoXConfig(**SHAPE),
    "granite": lambda: hf.GraniteConfig(
        **SHAPE, attention_multiplier=0.2, embedding_multiplier=2.0, residual_multiplier=0.7, logits_scaling=2.0
    ),
    "smollm3": lambda: hf.SmolLM3Config(**SHAPE, no_rope_layers=[1, 0, 1]),
    "qwen3_moe": lambda: hf.Qwen3MoeConfig(**SHAPE, **EXPERTS, num_experts=4, head_dim=16),
    "gpt_oss": lambda: hf.GptOssConfig(**SHAPE, **ALTERNATING, num_local_experts=4, num_experts_per_tok=2, head_dim=16),
    "gemma2": lambda: hf.Gemma2Config(
        **SHAPE, **ALTERNATING, head_dim=16, attn_logit_softcapping=2.0, query_pre_attn_scalar=16
    ),
    "deepseek_v3": lambda: hf.DeepseekV3Config(
        **SHAPE | {"num_key_value_heads": 6},
        **LATENT,
        **EXPERTS,
        n_routed_experts=4,
        n_group=1,
        topk_group=1,
        first_k_dense_replace=1,
    ),
    "qwen3_5": lambda: hf.Qwen3_5TextConfig(
        **FOUR_LAYERS,
        **DELTA,
        head_dim=16,
        layer_types=["linear_attention", "full_attention", "full_attention", "linear_attention"],
    ),
    "lfm2": lambda: hf.Lfm2Config(**FOUR_LAYERS, layer_types=["conv", "full_attention", "conv", "full_attention"]),
    "gemma4": lambda: hf.Gemma4TextConfig(  # its global layers have fewer and wider KV heads
        **FOUR_LAYERS,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=31,
        head_dim=16,
        global_head_dim=32,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
    ),
    "cohere": lambda: hf.CohereConfig(**SHAPE, logit_scale=1.0),
}
CONFIGS = NATIVE | GENERAL
CONFIGS["bloom"] = lambda: hf.BloomConfig(**COMMON, hidden_size=32, n_layer=2, n_head=4)
# With one expert, no rounding can send a token to another.
CONFIGS["gpt_oss-dense"] = lambda: hf.GptOssConfig(
    **SHAPE, **ALTERNATING, num_local_experts=1, num_experts_per_tok=1, head_dim=16
)
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION_CHAT = (
    "{% for m in messages %}{{ '<|bot|>' if m.role == 'assistant' else '<|user|>' }}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}<|bot|>"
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


def save(name, folder, **changes):
    torch.manual_seed(0)
    if name in ("llava", "chameleon", "qwen2_5_vl"):
        model, processor = globals()[name]()
    else:
        config = CONFIGS[name]()
        config.update(changes)
        model = hf.AutoModelForCausalLM.from_config(config)
        processor = byte_tokenizer(chat_template=CHAT if name.startswith("llama") or name in GENERAL else None)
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


def qwen2_5_vl():
    tokenizer = byte_tokenizer(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"])
    marks = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 48}
    config = hf.Qwen2_5_VLConfig(
        text_config=SHAPE | {"vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config=tower | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
        **dict(zip(marks, range(VOCABULARY, len(tokenizer)), strict=True)),
    )
    pictures = hf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    template = VISION_CHAT.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
    processor = for_pictures(hf.Qwen2_5_VLProcessor)(pictures, tokenizer, chat_template=template)
    return hf.Qwen2_5_VLForConditionalGeneration(config), processor
