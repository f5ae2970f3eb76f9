"""Loaded models, kept within a memory budget."""

import gc
import threading
from collections import OrderedDict

from kvdemo.limits import megabytes
from kvdemo.models.load import load_model, precision_of
from kvdemo.models.model import Model
from kvdemo.schema.events import Notify

# transformers changes process-wide settings while it loads a model, and two loads at once would not restore them.
LOADING = threading.Lock()


class ModelRegistry:
    """Drops the least recently used models once the budget is passed. The newest always stays."""

    def __init__(self, budget: int | None = None) -> None:
        self._budget = budget
        self._models: OrderedDict[tuple[str, str], Model] = OrderedDict()  # by name and precision
        self._lock = threading.Lock()
        self._progress = "Loading", 0.0

    def loaded(self, name: str, dtype: str | None = None) -> Model | None:
        key = name, precision_of(None, dtype)
        with self._lock:
            if key in self._models:
                self._models.move_to_end(key)
            return self._models.get(key)

    def get(self, name: str, notify: Notify | None = None, dtype: str | None = None) -> Model:
        if model := self.loaded(name, dtype):
            return model

        def pass_on(text: str, fraction: float) -> None:
            self._progress = text, fraction
            if notify:
                notify(text, fraction)

        while not LOADING.acquire(timeout=0.2):
            if notify:  # whoever waits sees the progress of the load ahead
                notify(*self._progress)
        try:
            if model := self.loaded(name, dtype):
                return model
            self._progress = f"Loading {name}", 0.0
            model = load_model(name, dtype=dtype, notify=pass_on)
            budget = megabytes("KVDEMO_MODEL_MB", 4000) if self._budget is None else self._budget
            with self._lock:
                self._models[name, precision_of(None, dtype)] = model
                while len(self._models) > 1 and sum(kept.weight_bytes for kept in self._models.values()) > budget:
                    self._models.popitem(last=False)
            gc.collect()
            return model
        finally:
            LOADING.release()
