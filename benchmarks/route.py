"""The OpenAI-compatible route against the same chat in Python, and eight clients against one."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from openai import OpenAI

import kvdemo

ROUNDS, TURNS, TOKENS = 5, 10, 64
TEXT = Path(__file__).parents[1] / "examples/lighthouse.txt"


def tenth_turn(cache: kvdemo.Cache, client: OpenAI, number: int) -> float:
    """The time to its first token through the route, as a multiple of that in Python."""
    chat, messages = cache.chat(), list[Any]()
    for turn in range(TURNS):
        question, heard = f"Question {number}.{turn}: what is the cat called?", list[float]()
        began = time.perf_counter()
        chat.ask(question, max_new_tokens=4, on_text=lambda _, heard=heard: heard.append(time.perf_counter()))
        in_python, began = heard[0] - began, time.perf_counter()
        messages.append({"role": "user", "content": question})
        stream = client.chat.completions.create(model="any", messages=messages, max_tokens=4, stream=True)
        chunks = [(time.perf_counter(), chunk.choices[0].delta.content or "") for chunk in stream]
        messages.append({"role": "assistant", "content": "".join(text for _, text in chunks)})
    return (chunks[1][0] - began) / in_python


def tokens_a_second(client: OpenAI, clients: int) -> float:
    def ask(number: int) -> int:
        messages: Any = [{"role": "user", "content": f"Write a long story about lighthouse number {number}."}]
        usage = client.chat.completions.create(model="any", messages=messages, max_tokens=TOKENS).usage
        return usage.completion_tokens if usage else 0

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(ask, range(clients))) / (time.perf_counter() - began)


def main() -> None:
    cache = kvdemo.compress(kvdemo.Request.model, TEXT, "auto")
    with tempfile.TemporaryDirectory() as folder:
        cache.save(path := Path(folder, "cache.safetensors"))
        command = [sys.executable, "-m", "kvdemo", "chat", str(path), "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = next(line.split()[-1] for line in server.stderr or () if line.startswith("Serving"))
                client = OpenAI(base_url=url, api_key="none")
                ratios = sorted(tenth_turn(cache, client, number) for number in range(ROUNDS))
                spread = f"{ratios[0]:.2f}-{ratios[-1]:.2f}"
                print(f"A tenth turn's first token / Python's: {median(ratios):.2f} ({spread}); ≤ 1.2")
                one, eight = (median(tokens_a_second(client, count) for _ in range(3)) for count in (1, 8))
                print(f"Tokens a second for eight clients / one: {eight:.0f} / {one:.0f} = {eight / one:.2f}; ≥ 2")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
