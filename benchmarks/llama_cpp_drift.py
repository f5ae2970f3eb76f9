"""The drift of our q8_0 and q4_0 lanes beside llama.cpp's own, on the same weights and tokens.

python benchmarks/llama_cpp_drift.py xquad.en.json LLAMA_PERPLEXITY, the last being llama.cpp's program of that name.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import evidence_rows
import gguf
import numpy as np
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

import kvdemo

MODEL, FORMATS, WINDOW, WINDOWS = "HuggingFaceTB/SmolLM2-360M-Instruct", ("q8_0", "q4_0"), 256, 8
PATH = Path(__file__).parents[1] / "kvdemo/data/llama_cpp_drift.json"


def write_gguf(path: Path) -> None:
    """In float32, with the rotary pairs side by side, as llama.cpp has them."""
    model, writer = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), gguf.GGUFWriter(path, "llama")
    config, folder = model.config, Path(snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt"]))
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    vocabulary = json.loads((folder / "vocab.json").read_text("utf-8"))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges((folder / "merges.txt").read_text("utf-8").splitlines()[1:])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if re.search("[qk]_proj", name):
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def theirs(program: str, text: str, folder: Path) -> tuple[dict[str, float], list[list[int]]]:
    """Its drift from its own cache of 16 bits, over the second half of each window, and the windows' tokens."""
    write_gguf(folder / "model.gguf")
    (folder / "text").write_text(text, encoding="utf-8")
    flags = f"-m model.gguf -f text -c {WINDOW} -b {WINDOW} --chunks {WINDOWS} -fa on --kl-divergence-base base"

    def run(*more: str) -> str:
        return subprocess.run(
            [program, *flags.split(), *more], cwd=folder, capture_output=True, text=True, check=True
        ).stdout

    run()
    printed = {name: run("--kl-divergence", "-ctk", name, "-ctv", name) for name in FORMATS}
    tokens = np.fromfile(folder / "base", np.int32, WINDOW * WINDOWS, offset=20)  # after its name and three counts
    drifts = {name: float(re.findall(r"Mean +KLD: +(\S+)", output)[0]) for name, output in printed.items()}
    return drifts, tokens.reshape(WINDOWS, WINDOW).tolist()


def main(xquad: str, program: str) -> None:
    text = "\n\n".join(row["context"] for row in evidence_rows.articles(Path(xquad), 1))
    with tempfile.TemporaryDirectory() as folder:
        drifts, windows = theirs(program, text, Path(folder))
    model, half, lanes = kvdemo.load_model(MODEL), WINDOW // 2 + 1, list(map(kvdemo.Lane, FORMATS))
    requests = (kvdemo.Request(context_ids=ids[:half], forced_ids=ids[half:], lanes=lanes) for ids in windows)
    reports = [kvdemo.run(request, model) for request in requests]
    rows = {
        name: {"kvdemo": fmean(report.lanes[at].drift for report in reports), "llama.cpp": drifts[name]}
        for at, name in enumerate(FORMATS)
    }
    PATH.write_text(json.dumps(rows, indent=1) + "\n", encoding="utf-8")
    print(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
