"""The model's tree, from real jobs."""

import pytest

NAMES = ["Net", "Net.embed", "Net.embed.0", "Net.embed.1", "Net.embed.2", "Net.h.0-2"]
NAMES += [f"Net.h.0-2.{name}" for name in ("attn", "mlp", "proj")]


def layers_of(site, *arguments, program="layered.train"):
    job = site.job(program, *arguments)
    capture = site.capture(job, active_iters=4, modules=True)
    job.finish()
    return capture, {each.name: each for each in site.client.summary(capture.id).layers}


@pytest.mark.recorders("ring", "kineto")
@pytest.mark.parametrize("how", ["plain", "checkpoint", "reentrant"])
def test_backward_goes_to_the_layer_that_made_it_and_blocks_share_a_row(shared_site, how):
    capture, layers = layers_of(shared_site, how)
    assert list(layers) == NAMES
    net, block, attn, mlp = (
        layers[name] for name in ("Net", "Net.h.0-2", "Net.h.0-2.attn", "Net.h.0-2.mlp")
    )
    assert [(each.calls, each.depth) for each in (net, block, mlp)] == [(1, 0), (3, 1), (3, 2)]
    assert (block.repeats, block.kind) == (3, "Block")
    assert attn.forward_ms >= 6 and mlp.backward_ms >= 30 and mlp.host_forward_ms is None
    assert how == "plain" or attn.backward_ms >= 6  # it is run again
    assert net.backward_ms >= block.backward_ms >= mlp.backward_ms + attn.backward_ms
    [rank] = shared_site.client.summary(capture.id).ranks
    assert 0.7 * rank.phases.backward_ms < net.backward_ms <= 1.01 * rank.phases.backward_ms
    assert "  h.0-2 (Block)" in shared_site.profctl("show", capture.id).stdout


def test_a_slow_block_and_unlike_models_of_one_class_have_rows_of_their_own(shared_site):
    _, layers = layers_of(shared_site, program="layered.unlike")
    assert layers["Net.h.0-1,3-4"].repeats == 4 and layers["Net.h.2.attn"].forward_ms >= 200
    assert (layers["Sequential.0"].kind, layers["Sequential#2.0"].kind) == ("ReLU", "Linear")


@pytest.mark.sim
def test_on_a_device_the_times_are_those_of_the_kernels(shared_sim_site):
    _, layers = layers_of(shared_sim_site, "plain", "cuda")
    mlp, proj = layers["Net.h.0-2.mlp"], layers["Net.h.0-2.proj"]
    assert mlp.host_backward_ms >= 30 and mlp.backward_ms < proj.backward_ms / 4
    assert 1.5 < proj.backward_ms / proj.forward_ms < 3
