"""A task's results as the messages that static/*.js read. Arrays travel as little-endian base64."""

import base64
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvdemo import fields
from kvdemo.events import Finished, LaneStart, Started, Step, Token
from kvdemo.files.picture import data_uri
from kvdemo.models.model import Model
from kvdemo.models.text_stream import label, pieces
from kvdemo.studies import thinking
from kvdemo.studies.alone import Alone
from kvdemo.studies.sweep import Point, Sweep, describe
from kvdemo.ui.tasks import Task

Message = dict[str, Any]


def pack(array: NDArray[Any]) -> str:
    return base64.b64encode(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()).decode()


class Encoder:
    def __init__(self, model: Model, task: Task) -> None:
        self._model, self._task = model, task
        self._thoughts: list[thinking.Thought] = []

    def __call__(self, result: Started | Step | Finished | Sweep | Alone | thinking.Thought) -> Message:
        match result:
            case Started():
                return self._start(result)
            case Step():
                return {"type": "step", "ratio": result.new_ratio, "tokens": list(map(self._token, result.tokens))}
            case Finished():
                report = result.report.to_dict()
                for masks in report["lanes"]:  # the browser has both already
                    del masks["kept"], masks["final_kept"]
                return {"type": "finished", "report": report}
            case Sweep():
                points = {"full": _point(result.full), "points": list(map(_point, result.points))}
                return {"type": "sweep", **fields.plain(result), **points}
            case Alone():
                lane = self._task.job.request.lanes[result.lane]
                return {"type": "alone", **fields.plain(result), "name": describe(lane)}
            case thinking.Thought():
                self._thoughts.append(result)
                verdict = thinking.verdict(self._thoughts, len(result.logprobs))
                return {"type": "thought", **fields.plain(result), "logprobs": None, "verdict": verdict}

    def _start(self, started: Started) -> Message:
        job, tokenizer = self._task.job, self._model.tokenizer
        ids, picture = job.prompt.context + job.prompt.question, job.prompt.picture
        labels, shares = {token: label(tokenizer, token) for token in set(ids)}, pieces(tokenizer, ids)
        return {
            "type": "start",
            "request": job.request.to_dict(),
            "layers": self._model.geometry.layers,
            "heads": self._model.geometry.kv_heads,
            "context": len(job.prompt.context),
            "end": job.end,
            "pieces": shares,
            "labels": {at: labels[token] for at, token in enumerate(ids) if labels[token] != shares[at]},
            "picture": picture and {"uri": data_uri(picture.seen), "positions": picture.positions},
            "context_bytes": started.context_bytes,
            "full_cache_bytes": started.full_cache_bytes,
            "lanes": list(map(_lane, started.lanes)),
        }

    def _token(self, token: Token) -> Message:
        assert token.frame
        return {
            "lane": token.lane,
            "text": token.text,
            "label": label(self._model.tokenizer, token.id),
            "logprob": token.logprob,
            "kl": token.kl,
            "lost": token.attention_lost,
            "departs": token.departs,
            "bytes": token.cache_bytes,
            "flips": pack(token.frame.flips),
            "attention": pack(token.frame.mean),
        }


def _lane(lane: LaneStart) -> Message:
    preview = lane.preview
    return {
        "kept": pack(np.packbits(lane.kept)),
        "preview": preview
        and {"rank": pack(preview.rank), "counts": pack(preview.counts), "bytes": preview.cache_bytes},
        "details": lane.details,
        "plot": lane.plot,
    }


def _point(point: Point) -> Message:
    return {**fields.plain(point), "name": describe(point.lane)}
