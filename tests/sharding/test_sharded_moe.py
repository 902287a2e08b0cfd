import functools

import jax
import numpy as np
import pytest
from explained import rows_of
from jax import P
from meshes import AB, AUTO, EXPLICIT, MIXED, make_mesh, may_pad, run_sharded
from mixtures import check, expected_passes, gaussian, passes, random_case
from reference import F32, assert_close, f64

from jaxbf16 import autocast, moe, monitor, saveable

pytestmark = pytest.mark.usefixtures("on_cpu")


def skewed_case(rng, tokens=32, width=128, hidden=256):
    case = random_case(rng, tokens, 8, 3, width, hidden)
    case.experts[..., 0] = 5
    case.experts[1, ..., 1], case.experts[2, ..., 2] = -1, 8
    case.weights[1, ..., 1] = np.nan
    return case


def run_layout(layer, case, tokens, up, types=AUTO, run=True):
    down = P(up[0], up[2], up[1])
    of_floats = tokens, up, up, down
    specs = (*of_floats, tokens, tokens, tokens), (tokens, *of_floats, tokens)
    return run_sharded(functools.partial(passes, layer), case, *specs, types, run)


LAYOUTS = {
    "experts": (P(AB), P(AB, None, None)),
    "data and experts": (P(AB), P("b", None, None)),
    "experts and tensor": (P("b"), P("b", None, "a")),
    "replicated tokens": (P(), P("b", None, None)),
    "fully sharded and tensor": (P("a"), P(None, "a", "b")),
}


@pytest.mark.parametrize(
    ("layout", "types"),
    [*((layout, AUTO) for layout in LAYOUTS), *((name, EXPLICIT) for name in list(LAYOUTS)[2::2])],
)
def test_sharded_jit_gives_one_devices_result(layout, types, rng):
    tokens, up = LAYOUTS[layout]
    case = skewed_case(rng, 32, 256 if up[1] else 128, {None: 128, "a": 256, "b": 512}[up[2]])
    check(run_layout(moe, case, tokens, up, types)[0], expected_passes(case))


@may_pad
@pytest.mark.parametrize(
    ("up", "types"), [(P("a", None, "b"), AUTO), (P(None, None, "b"), EXPLICIT)]
)
def test_shards_of_h_may_cut_blocks(up, types, rng):
    case = skewed_case(rng, hidden=320)
    results, collectives = run_layout(moe, case, P(), up, types)
    check(results, expected_passes(case))
    assert not [c for c in collectives if (c.kind, c.itemsize) == ("all-gather", 1)]


def test_an_expert_axis_of_one_device_repeats_no_product(rng):
    case = skewed_case(rng)
    mesh = jax.make_mesh((1, 8), AB, EXPLICIT, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        matrices = jax.device_put(case[1:4], P("a"))
        rows = rows_of(functools.partial(passes, moe), case.x, *matrices, *case[4:])
    assert len(rows) == 9


@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
def test_tokens_travel_as_fp8_and_nothing_else_moves(types, rng):
    # These tokens outweigh the experts, which must stay where they are all the same.
    case = random_case(rng, 4096, 8, 3, 128, 256)
    # What `checkpoint` saves cannot be dropped as unused, so the products must never be sent.
    layer = jax.checkpoint(moe, policy=saveable)
    _, collectives = run_layout(layer, case, *LAYOUTS["experts"], types, run=False)
    large = sorted((c.kind, c.itemsize, c.size) for c in collectives if c.size > case.experts.size)
    assert set(large) == {("all-gather", 1, case.x.size), ("all-to-all", 2, case.x.size)}
    assert len(large) <= 5  # After `checkpoint`, x is gathered again.


def test_explain_lists_the_products_that_are_made_again(rng):
    case = skewed_case(rng)

    def loss(params, x):
        return moe(x, *(params[name] for name in "gud"), *case[4:6]).astype(F32).sum()

    for types, expected in [(EXPLICIT, "gud" + "gudgud"), (AUTO, "gud" + "dgud")]:
        with jax.set_mesh(make_mesh(types)):
            params = dict(zip("gud", jax.device_put(case[1:4], P("b")), strict=True))
            rows = rows_of(jax.grad(autocast(loss)), params, case.x)
        assert "".join(row[0] for row in rows) == expected


def test_passes_that_are_sharded_differently_agree(rng):
    case, mesh = skewed_case(rng), make_mesh()
    everywhere = jax.NamedSharding(mesh, P())

    def forward(x, *rest):
        return jax.vjp(lambda *floats: moe(*floats[:4], case.experts, floats[4]), x, *rest)

    with jax.set_mesh(mesh):
        matrices = jax.device_put(case[1:4], jax.NamedSharding(mesh, P("b")))
        y, pullback = jax.jit(forward, out_shardings=everywhere)(case.x, *matrices, case.weights)
        gradients = jax.jit(lambda f, dy: f(dy), out_shardings=everywhere)(pullback, case.dy)
    check((y, *gradients), expected_passes(case))


def mapped(axis_name, tokens, experts, **options):
    specs = (tokens, experts, experts, experts, tokens, tokens)
    layer = functools.partial(moe, axis_name=axis_name)
    return jax.shard_map(layer, in_specs=specs, out_specs=tokens, **options)


@pytest.mark.parametrize(
    ("layer", "tokens", "up", "types"),
    [
        (mapped(AB, P(AB), P(AB)), P(AB), P(AB, None, None), EXPLICIT),
        (mapped("b", P(AB), P("b"), check_vma=False), P(AB), P("b", None, None), AUTO),
        (mapped("a", P("a"), P("a"), axis_names={"a"}), P("a"), P("a", None, "b"), MIXED),
    ],
    ids=["experts", "data and experts", "partly manual"],
)
def test_axis_name_gives_one_devices_result(layer, tokens, up, types, rng):
    case = skewed_case(rng, (8, 4), hidden=512 if up[2] else 128)
    results, collectives = run_layout(layer, case, tokens, up, types)
    check(results, expected_passes(case))
    gathered = sorted(c.size for c in collectives if (c.kind, c.itemsize) == ("all-gather", 1))
    assert len(gathered) == 2


def test_pmap_with_axis_name(rng):
    case = skewed_case(rng, hidden=128)
    both = functools.partial(passes, functools.partial(moe, axis_name="i"))
    results = jax.pmap(both, "i", devices=jax.devices("cpu")[:4])(
        *(a.reshape(4, -1, *a.shape[1:]) for a in case)
    )
    check([np.concatenate(np.asarray(y)) for y in results], expected_passes(case))


def test_monitor_adds_up_the_shards(rng):
    case = skewed_case(rng)

    case = gaussian(rng, case)
    case.x[0, 0] = np.inf

    def health(layer, *args):
        return monitor(lambda *args: layer(*args).astype(F32).sum())(*args)[1].scalars()

    tokens, up = LAYOUTS["experts and tensor"]
    specs = tokens, up, up, P("b", "a"), tokens, tokens
    whole = jax.jit(functools.partial(health, moe))(*case[:6])
    for layer in (moe, mapped("b", tokens, P("b"))):
        sharded, _ = run_sharded(functools.partial(health, layer), case[:6], specs, P())
        assert sharded.keys() == whole.keys()
        for key, value in whole.items():
            assert_close(np.asarray(sharded[key]), f64(value), 1e-3)
