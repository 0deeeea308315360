"""What docs/stability.md promises: keys keep their values, and stored objects keep opening.

Run as a script, it adds the digests of new functions. It never changes an old one.
"""

import json
import pickle

import pytest
import torch
from frozen_cases import FIXTURES, cases, digest, golden
from helpers import assert_same, cpu_path

import torchrand as tr


@pytest.mark.parametrize("path", tr.info()["cpu_paths"])
def test_golden_digests(path, device):
    expected = golden()
    with cpu_path(path):
        actual = {name: digest(function(device)) for name, function in cases()}
    assert actual == expected


def test_the_default_key_follows_torchs_seed():
    torch.manual_seed(0)
    assert tr.draw_key().tolist() == json.loads((FIXTURES / "default_key.json").read_text())


def stored_model():
    """What fixtures/model-0.1.0.pickle holds: every layer, a patch, and one shared Generator."""
    g = tr.Generator(2**64 - 5, 2**63 + 24)
    layers = [getattr(tr.nn, name)(0.125, generator=g) for name in tr.nn.__all__]
    model = torch.nn.Sequential(*layers, torch.nn.Dropout(0.125))
    tr.patch(model, g)
    return model


def test_a_pickled_model_opens_whole():
    model, x = pickle.loads((FIXTURES / "model-0.1.0.pickle").read_bytes()), torch.ones(9, 8, 7)
    assert model[0].generator is model[1].generator
    assert_same(model(x), stored_model()(x))


def test_pickled_functions_and_patches_open():
    stored = pickle.loads((FIXTURES / "functions-0.1.0.pickle").read_bytes())
    for module, functions in ((tr, stored["functions"]), (tr.init, stored["init"])):
        assert functions and all(f is getattr(module, name) for name, f in functions.items())
        assert pickle.loads(pickle.dumps(functions)) == functions
    assert stored["window"] == tr.Window((4,), (1,))
    with stored["override"]:
        assert_same(torch.rand(5), tr.rand(5, key=tr.key(3)))
    x = torch.ones(99)
    assert_same(stored["model"](x), tr.dropout(x, 0.25, key=tr.key(4)))
    stored["handle"].undo()
    assert "forward" not in vars(stored["model"])


def test_the_blocks_that_0_2_0_pickled_open():
    stored, x = pickle.loads((FIXTURES / "blocks-0.2.0.pickle").read_bytes()), torch.ones(2, 99)
    with stored["override"]:
        assert_same(torch.rand(5), tr.rand(5, key=tr.key(3)))
    with tr.per_sample(tr.key(5), [1, 2]):
        expected = tr.dropout(x)
    with stored["per_sample"]:
        assert_same(tr.checkpoint(tr.dropout, x), expected)
    assert_same(stored["model"](x), tr.dropout(x, 0.25, key=tr.key(4)))
    stored["handle"].undo()
    assert "forward" not in vars(stored["model"])


def objects():
    """What fixtures/objects-0.3.0.pickle holds: one of everything that can be pickled."""
    model, loader = torch.nn.Dropout(0.25), tr.data.DataLoader(range(8), 2, seed=0, drop_last=True)
    samples = next(iter(loader))[1]
    loader.seek(1)
    with tr.record() as draws:
        tr.rand(2, 9, key=tr.key(1), window=tr.Window((4, 9), (2, 0)))
    return {
        "override": tr.override(tr.Generator(3)),
        "per_sample": tr.per_sample(tr.key(5), [1, 2], dim=1),
        "stock": tr.stock(),
        "model": model,
        "handle": tr.patch(model, tr.Generator(4)),
        "record": draws,
        "draw": draws[0],
        "samples": samples,
        "loader": loader,
        "optimiser": tr.optim.AdamW([torch.nn.Parameter(torch.ones(2))]),
        "sampler": tr.TokenSampler(tr.key(1)),
    }


def behaviour(stored):
    x, drawn = torch.ones(9, 2), []
    for name in "override", "per_sample", "stock":
        torch.manual_seed(0)
        with tr.override(), stored[name]:
            drawn.append(torch.rand(9, 2))
    with stored["samples"]:
        drawn.append(torch.rand(2, 9))
    drawn += [stored["model"](x), stored["sampler"](x.long()[:1], x[:1])]
    drawn += [batch for batch, _ in stored["loader"]]
    stored["handle"].undo()
    assert "forward" not in vars(stored["model"]) and stored["optimiser"].defaults["seed"] == 0
    assert stored["draw"].matches(objects()["draw"]) and stored["draw"].matches(stored["record"][0])
    return drawn


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_what_0_3_0_pickled_opens_and_pickles_again(protocol):
    def old():
        return pickle.loads((FIXTURES / "objects-0.3.0.pickle").read_bytes())

    expected = behaviour(objects())
    for stored in old(), *[pickle.loads(pickle.dumps(x, protocol)) for x in (old(), objects())]:
        torch.testing.assert_close(behaviour(stored), expected, rtol=0, atol=0)


def test_a_stored_block_keeps_its_rule():
    old = pickle.loads((FIXTURES / "objects-0.3.0.pickle").read_bytes())["per_sample"]
    new = tr.per_sample(tr.key(5), [1, 2], dim=1, layout="adjacent", shared=True)
    flat = tr.per_sample(tr.key(5), [1, 2], lengths=[3, 4])

    def draws(block, *shapes):
        with block:
            return torch.cat([torch.rand(shape).flatten() for shape in shapes])

    copies = [pickle.loads(pickle.dumps(block)) for block in (old, new, flat)]
    expected = draws(new, (3, 6), (3, 1))
    for block in old, *copies[:2]:
        assert_same(draws(block, (3, 6), (3, 1)), expected)
    assert_same(draws(copies[2], (7, 2)), draws(flat, (7, 2)))


def test_a_new_pickle_names_no_private_module():
    for name, value in objects().items():
        assert b"torchrand._" not in pickle.dumps(value), name
        assert b"torchrand.data._" not in pickle.dumps(value), name


def test_the_operators_keep_their_schemas():
    """Exported programs name them, and some private ones too."""
    for schema in (FIXTURES / "operators-0.1.0.txt").read_text().splitlines():
        name, _, overload = schema.removeprefix("torchrand::").partition("(")[0].partition(".")
        assert (
            str(getattr(getattr(torch.ops.torchrand, name), overload or "default")._schema)
            == schema
        )


def test_a_saved_state_and_generator_open():
    stored = torch.load(FIXTURES / "generator-0.1.0.pt", weights_only=True)
    for g in (stored["generator"], tr.Generator().set_state(stored["state"])):
        assert (g.initial_seed(), g.get_offset()) == (20111115, 9992)
        assert tr.bits(8, generator=g)[-1] == 1955073260


if __name__ == "__main__":
    digests = {name: digest(function("cpu")) for name, function in cases()} | golden()
    (FIXTURES / "digests.json").write_text(json.dumps(digests, indent=0, sort_keys=True) + "\n")
