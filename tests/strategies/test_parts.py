"""The public parts: that they suffice for the built-in strategies, and what a plug-in can do with them."""

import ast
import importlib
import sys
from dataclasses import dataclass, replace

import pytest
import torch
from cases import BUILT_IN
from conftest import ROOT
from oracle import ids, stock

import kvdemo
from kvdemo import Lane, parts
from kvdemo.engine.context_reader import ContextReader
from kvdemo.engine.read import Tokens
from kvdemo.schema import groups, plugins, registry

REQUEST = {"context_ids": ids(60), "question_ids": ids(3, 1), "forced_ids": ids(4, 2)}
OTHERS = [Lane(name) for name in ("full", "kvzip", "knorm", "attention_matching")]

pytestmark = pytest.mark.usefixtures("own_registry")


def register(recipe, base=kvdemo.Evicting):
    return kvdemo.register(type("Mine", (base,), {"name": "mine", "recipe": lambda _: recipe, "__module__": __name__}))


def run(model, *lanes, **changes):
    return kvdemo.run({**REQUEST, "lanes": list(lanes), **changes}, model).lanes


@pytest.mark.parametrize("file", sorted((ROOT / "kvdemo/strategies").rglob("*.py")), ids=lambda file: file.stem)
def test_a_built_in_strategy_uses_only_the_public_parts(file):
    allowed = {"kvdemo.parts": set(parts.__all__)}
    if file.name == "presets.py":  # which ties them to their names
        allowed |= {"kvdemo.schema": {"catalogue"}, "kvdemo.schema.registry": {"Strategy"}}
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("kvdemo") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("kvdemo")):
            own = node.module.startswith("kvdemo.strategies.")
            assert own or {alias.name for alias in node.names} <= allowed.get(node.module, set()), node.module
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__"):
            assert ast.unparse(node.value) == "self", ast.unparse(node)


def test_the_docs_name_every_public_part_and_need():
    text = (ROOT / "docs/plugins.md").read_text(encoding="utf-8")
    assert [name for name in (*parts.__all__, *parts.base.NEEDS) if f"`{name}" not in text] == []


@pytest.mark.parametrize(
    "name", ["h2o", "prefixkv", "kvgrad", "criticalkv", "compactor", "think_keys", "auto", "attention_matching"]
)
def test_a_built_in_strategy_does_the_same_as_a_plugin(name, tiny):
    def foreign(part):
        own = part and type("Foreign", (type(part),), {"__module__": __name__})
        return part and own(**vars(part))

    recipe = kvdemo.recipe(name)
    register(
        replace(
            recipe, **{role: foreign(getattr(recipe, role)) for role in ("scorer", "allocator", "policy", "rewrite")}
        )
    )
    built_in, plugged = run(tiny("llama-wide"), Lane(name, size=0.8), Lane("mine", size=0.8))
    assert (plugged.final_kept, plugged.size) == (built_in.final_kept, built_in.size)
    assert plugged.logprobs == pytest.approx(built_in.logprobs, abs=1e-4)


def test_only_what_is_declared_is_computed(tiny, monkeypatch):
    calls, feed = [], Tokens.behind
    decoder = type(tiny().decoder)
    for owner, name in ((decoder, "output_projection"), (decoder, "gradients"), (ContextReader, "probes")):
        monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"{name} was computed"))
    monkeypatch.setattr(Tokens, "behind", lambda *given: calls.append(given[1].ids) or feed(*given))

    class Looking(parts.Scorer):
        def score(self, layer):
            assert not layer.declared
            return layer.positions

    register(parts.Recipe(Looking()))
    run(tiny(), Lane("mine"), Lane("cur"), Lane("chunkkv"))
    assert calls == [[]]  # one pass, behind nothing


@pytest.mark.parametrize(
    ("need", "use"),
    [
        ("hidden_states", {"score": lambda self, layer: layer.hidden_states.norm(dim=1)}),
        ("output_projection", {"score": lambda self, layer: layer.output_projection.sum() * layer.positions}),
        ("replay", {"rescore": lambda self, scores, reader: reader.replays()}),
        ("gradients", {"rescore": lambda self, scores, reader: reader.gradient_replays()}),
        ("probes", {"rescore": lambda self, scores, reader: reader.probes()}),
    ],
)
def test_a_need_must_be_declared_whatever_the_other_lanes_declare(need, use, tiny):
    register(parts.Recipe(type("Own", (parts.Scorer,), use | {"__module__": __name__})()))
    with pytest.raises(kvdemo.RequestError, match=rf"Add needs = \('{need}',\)"):
        run(tiny(), Lane("mine"), Lane("kvzip_plus"))
    register(parts.Recipe(type("Own", (parts.Scorer,), use | {"needs": (need,), "__module__": __name__})()))
    assert run(tiny(), Lane("mine"))[0].achieved_ratio == 0.5


class Vandal(parts.Scorer):
    needs = ("replay", "output_projection")

    def rescore(self, scores, reader):
        for replay in (yield from reader.replays()):
            replay.queries[0].zero_()
        reader.layers[0].keys.zero_()
        reader.output_projection(0).zero_()


class Shuffling(parts.Allocator):
    def counts(self, ranking, budget):
        ranking.rank.zero_()
        return super().counts(ranking, budget)


@pytest.mark.parametrize(
    "recipe", [lambda: parts.Recipe(Vandal()), lambda: replace(kvdemo.recipe("knorm"), allocator=Shuffling())]
)
def test_writing_to_shared_tensors_leaves_the_other_lanes_as_they_were(recipe, tiny, monkeypatch):
    alone = run(tiny(), *OTHERS)
    register(recipe())
    for beside, own in zip(run(tiny(), Lane("mine"), *OTHERS)[1:], alone, strict=True):
        assert beside.kept == own.kept and beside.logprobs == pytest.approx(own.logprobs, abs=1e-4)


def test_two_settings_of_a_part_that_is_no_dataclass_are_not_taken_for_one(tiny):
    class Signed(parts.Scorer):
        def __init__(self, sign):
            self.sign = sign

        def score(self, layer):
            return self.sign * layer.positions

    @kvdemo.register
    class Mine(kvdemo.Evicting):
        name = "mine"
        sign: int = kvdemo.option(1)

        def recipe(self):
            return parts.Recipe(Signed(self.sign))

    newest, oldest = run(tiny(), Lane("mine"), Lane("mine", options={"sign": -1}))
    assert (newest.kept[0][0], oldest.kept[0][0]) == (list(range(30, 60)), list(range(30)))


def part(base, **methods):
    return type("Own", (base,), methods | {"__module__": __name__})()


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (None, "must be a kvdemo.parts.Recipe"),
        (parts.Recipe(), "needs a scorer"),
        (parts.Recipe(part(parts.Scorer, needs=("hiden_states",))), "Did you mean 'hidden_states'"),
        (
            parts.Recipe(part(parts.Scorer, order=lambda _, scores, sinks: scores.int() * 0)),
            "each of a head's entries once",
        ),
        (
            parts.Recipe(parts.Scorer(), part(parts.Allocator, counts=lambda *_: 3)),
            r"counts of mine .* shape \[3, 2\], not int",
        ),
        (
            parts.Recipe(parts.Scorer(), policy=part(parts.Policy, priority=lambda *_: 1 / 0)),
            "mine failed at test_parts.py, line",
        ),
        (parts.Recipe(parts.Scorer(), rewrite=part(parts.Rewrite, analyse=lambda *_: [])), "must return a Rewriter"),
    ],
)
def test_a_wrong_part_is_named(recipe, message, tiny):
    register(recipe)
    with pytest.raises(kvdemo.KVDemoError, match=message):
        run(tiny(), Lane("mine"))


@pytest.mark.parametrize(
    ("recipe", "rule"),
    [
        (parts.Recipe(part(parts.Scorer, score=lambda _, layer: torch.rand(layer.n))), "The same request"),
        (
            parts.Recipe(part(parts.Scorer, score=lambda _, layer: layer.positions + layer.keys[0, 7, 0])),
            "contexts of 0, 1",
        ),
        (
            parts.Recipe(
                parts.Scorer(),
                part(parts.Allocator, counts=lambda _, ranking, budget: ranking.evenly(int(ranking.n * budget.ratio))),
            ),
            "The ratio is the share removed",
        ),
        (
            parts.Recipe(parts.Scorer(), policy=part(parts.Policy, limits=lambda _, quota, seen: [seen] * 3)),
            "its budget holds",
        ),
    ],
)
def test_the_check_finds_a_broken_rule(recipe, rule):
    with pytest.raises(kvdemo.KVDemoError, match=rf"(?s)mine breaks \d of the 9 rules:.*{rule}"):
        kvdemo.check_strategy(register(recipe))


@dataclass(frozen=True)
class Halves(parts.TokenFormat):
    def vector_bytes(self, width):
        return 2 * width

    def encode(self, vectors):
        return vectors.half().contiguous().view(torch.uint8)

    def decode(self, codes, width):
        return codes.view(torch.float16).float()


@pytest.mark.parametrize(
    ("recipe", "opens"),
    [
        (parts.Recipe(Vandal(), parts.Allocator()), True),
        (parts.Recipe(parts.Scorer(), policy=parts.Policy()), False),
        (parts.Recipe(parts.Scorer(), encoding=parts.Encoding(Halves(), Halves())), False),
    ],
)
def test_a_saved_cache_says_when_it_needs_its_plugin(recipe, opens, tiny, tmp_path):
    register(recipe)
    cache = kvdemo.compress(tiny(), ids(40), "mine")
    cache.save(tmp_path / "cache")
    answer = cache.ask(ids(3), max_new_tokens=3).token_ids
    del registry._registry["mine"]
    if opens:
        assert kvdemo.load_cache(tmp_path / "cache", tiny()).ask(ids(3), max_new_tokens=3).token_ids == answer
    else:
        with pytest.raises(kvdemo.RequestError, match="needs the plug-in with the strategy 'mine'"):
            kvdemo.load_cache(tmp_path / "cache", tiny())


def test_an_installed_package_brings_its_strategy_and_a_broken_one_only_warns(tiny, tmp_path, monkeypatch, caplog):
    (tmp_path / "their_method.py").write_text(
        "import kvdemo\n@kvdemo.register\nclass A(kvdemo.Evicting):\n    name = 'theirs'\n"
    )
    (info := tmp_path / "their_method-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: their-method\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[kvdemo.strategies]\ntheirs = their_method\nbroken = not_there\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "_installed", plugins._installed.__wrapped__)
    importlib.invalidate_caches()
    try:
        assert run(tiny(), Lane("theirs"), Lane("chunkkv", options={"scorer": "theirs"}))[0].kept[0][0] == list(
            range(30, 60)
        )
        assert (
            groups.described()["theirs"]["group"] == "Plug-ins" and caplog.text.count("not_there failed to load") == 1
        )
    finally:
        sys.modules.pop("their_method", None)


def test_every_built_in_strategy_is_in_one_group():
    assert {groups.described()[name]["group"] for name in BUILT_IN} == set(groups.IDEAS)


def watching(look, needs=()):
    """Registers a strategy whose scorer calls `look` with each layer."""

    def score(self, layer):
        look(layer)
        return layer.positions

    fields = {"name": "mine", "needs": needs, "score": score, "__module__": __name__}
    return kvdemo.register(type("Mine", (kvdemo.Evicting,), fields))


def test_a_scorer_sees_the_tokens_and_their_text(tiny):
    seen, text = [], "Zoë keeps 3 keys."
    watching(lambda layer: seen.append((layer.token_ids.tolist(), "".join(layer.tokens))))
    report = kvdemo.run(
        {"context": text, "question": "How many?", "lanes": [Lane("mine")], "max_new_tokens": 1}, tiny()
    )
    assert len(seen) == len(tiny().spec.layers) and all(found == report.context_ids for found, _ in seen)
    assert all(joined.endswith(text) for _, joined in seen)
    with pytest.raises(kvdemo.RequestError, match="reads the tokens cannot score again"):
        run(tiny(), Lane("decoding", options={"scorer": "mine", "interval": 2}))


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2", "lfm2", "deepseek_v3"])
@pytest.mark.parametrize("n", [1, 2, 17, 60])
def test_a_scorer_sees_the_log_probabilities_that_transformers_gives(family, n, tiny, folder, monkeypatch):
    monkeypatch.setattr("kvdemo.engine.context_reader.LOGITS_AT_ONCE", 16)
    seen, given = [], torch.tensor(ids(n))
    watching(lambda layer: seen.append(layer.logprobs), needs=("logprobs",))
    run(tiny(family), Lane("mine"), context_ids=ids(n))
    with torch.no_grad():
        logprobs = stock(folder(family))(given[None]).logits[0].log_softmax(1)
    expected = [0.0, *logprobs[torch.arange(n - 1), given[1:]].tolist()]
    assert seen and all(found.tolist() == pytest.approx(expected, abs=1e-3) for found in seen)


def test_log_probabilities_must_be_declared(tiny):
    watching(lambda layer: layer.logprobs)
    with pytest.raises(kvdemo.RequestError, match=r"Add needs = \('logprobs',\)"):
        run(tiny(), Lane("mine"))


@pytest.mark.parametrize("scorer", ["mine", *registry.available()["adakv"].choices()["scorer"]])
def test_any_scorer_can_be_lent_to_adakv(scorer, tiny):
    watching(lambda layer: layer.token_ids)
    [lane] = run(tiny(), Lane("adakv", 0.5, options={"scorer": scorer}), context_ids=ids(200))
    assert all(sum(map(len, heads)) == 100 * len(heads) for heads in lane.kept)


def test_adakv_keeps_the_best_of_a_lent_scorer_among_all_of_a_layers_heads(tiny):
    norms = []

    def score(self, layer):
        norms.append(layer.values.norm(dim=-1) + 0.2 * torch.arange(len(layer.values))[:, None])
        return norms[-1]

    kvdemo.register(type("Mine", (kvdemo.Evicting,), {"name": "mine", "score": score, "__module__": __name__}))
    [lane] = run(tiny(), Lane("adakv", 0.5, options={"scorer": "mine"}))
    for scores, heads in zip(norms, lane.kept, strict=True):
        assert [list(kept) for kept in heads] == [row.nonzero().flatten().tolist() for row in scores > scores.median()]
