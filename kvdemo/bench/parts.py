"""The names of the benchmark's parts. The command line lists them without loading torch."""

# Each name on the right can also be run alone.
GROUPS = {
    "steps": ("formats", "bfloat16-step", "opening"),
    "first-token": ("kvzip", "attention_matching", "auto", "auto-growth", "bfloat16-prefill"),
    "reuse": ("asking", "evaluating", "loading", "generating", "general-backend", "holding", "admitting"),
}
PARTS = (
    "speed",
    "memory",
    "load-memory",
    "waiting",
    "startup",
    "llama.cpp",
    *GROUPS,
    *(name for group in GROUPS.values() for name in group),
)
