"""Records the run that the lesson's first steps draw: one head's vectors and weights, for a sentence of ten tokens.

`make examples` runs it. A plug-in scorer copies the vectors out of the engine as it reads the sentence.
"""

import base64
import json
from pathlib import Path

import torch

import kvdemo
from kvdemo.calculator.shapes import SHAPES
from kvdemo.models.catalogue import CPU_MODELS

SENTENCE = "My dog is Max. I love my dog,"
LARGER, LENGTHS = "Llama 3.1 8B", (8192, 131_072)  # the longest texts that the two models take
RECORDING = Path(__file__).parent.parent / "kvdemo/web/tour/recording.js"
HEADER = "// Recorded with the real engine by benchmarks/record_lesson.py. Do not edit it.\n\n// prettier-ignore\n"


def read_sentence(model, ids):
    """Every layer, as the engine shows it to a scorer."""
    layers = []

    @kvdemo.register
    class Witness(kvdemo.Evicting):
        name = "witness"

        def score(self, layer):
            layers.append(layer.copy(()))
            return layer.positions

    kvdemo.compress(model, ids, "witness")
    return layers


def shades(vectors):
    """Base64 of a signed byte for each number. A few numbers are far larger than the rest, and are clipped."""
    scaled = vectors.float() / vectors.float().abs().quantile(0.95)
    return [base64.b64encode(row.numpy().tobytes()).decode() for row in (127 * scaled.clamp(-1, 1)).round().char()]


def record(model):
    ids = model.tokenizer.encode(SENTENCE)
    request = {"context_ids": ids[:-1], "question_ids": ids[-1:], "lanes": [{"strategy": "full"}], "max_new_tokens": 1}
    report, layers = kvdemo.run(request, model), read_sentence(model, ids)
    [lane], later = report.lanes, torch.ones(len(ids), len(ids), dtype=torch.bool).triu(1)
    logits = torch.stack([layer.queries @ layer.keys[:, None].mT * layer.scale for layer in layers])
    weights = logits.masked_fill(later, -torch.inf).softmax(-1)  # [layer, kv_head, group, query, key]
    on_answer = weights[..., -1, ids.index(lane.token_ids[0])]
    at, head, member = map(int, torch.unravel_index(on_answer.argmax(), on_answer.shape))
    layer, [larger] = layers[at], SHAPES[LARGER]
    number_bytes = lane.held_bytes // sum(one.keys.numel() + one.values.numel() for one in layers)
    larger_bytes = larger.count * larger.kv_heads * (larger.key_width + larger.value_width) * number_bytes
    return {
        "model": model.name.rpartition("/")[2],
        "tokens": report.prompt_pieces,
        "next": lane.text,
        "layer": at,
        "head": head * layer.spec.group + member,
        "queries": shades(layer.queries[head, member]),
        "keys": shades(layer.keys[head]),
        "values": shades(layer.values[head]),
        "weights": [[round(weight, 3) for weight in row] for row in weights[at, head, member].tolist()],
        "shape": {"layers": len(layers), "heads": layer.spec.kv_heads, "width": layer.spec.key_width},
        "numberBytes": number_bytes,
        "held": lane.held_bytes,
        "longest": LENGTHS[0],
        "larger": {"model": LARGER, "tokenBytes": larger_bytes, "longest": LENGTHS[1]},
    }


if __name__ == "__main__":
    recording = record(kvdemo.load_model(CPU_MODELS[0], dtype="float32"))
    fields = "".join(f"  {json.dumps(name)}: {json.dumps(value)},\n" for name, value in recording.items())
    RECORDING.write_text(f"{HEADER}export const RECORDING = {{\n{fields[:-2]}\n}};\n")
