"""Causes in the model: its types, its operators, and arithmetic that it does not need."""

from tests.support.gpu_scenes import ELEMENTWISE
from tests.support.sampled_scenes import BACKWARD, LAYER, MAIN, TORCH, UPDATE, own
from tests.support.scenes import NODE
from tests.trace.findings.examples import CPU, DEVICE, example, mentions, steps_of

FORWARD = [MAIN, LAYER, own("Net.forward", 20)]
OPTIMIZER = {
    "name": "AdamW",
    "can_fuse": True,
    "values": {"float32": 6400},
    "tensors": [{"shape": [80, 80]}],
}


def plain(device, **facts):
    return steps_of(lambda made, _: made.passes(), device).noting(**facts)


@example("float64", "configure", "Use float32")
def float64(miss, device):
    values = {"float64": 1 if miss else 9, "float32": 5}
    return plain(device, optimizers=[{"values": values}], code=mentions("double"))


@example("no-tensor-cores", "main", "Allow TF32", DEVICE)
def float32_products(miss, device):
    kernel = "cutlass_80_tensorop_s1688gemm" if miss else "ampere_sgemm_128x64_tn"
    return steps_of(lambda j, _: j.compute("aten::linear", 9000, kernel=kernel), device)


@example("layout", "main", "channels_last", DEVICE)
def layout(miss, device):
    def step(made, _):
        made.compute(
            "aten::conv2d", 300 if miss else 5000, kernel="cudnn::nchwToNhwcKernel"
        ).passes()

    return steps_of(step, device)


@example("emulated-precision", "configure", "Use float32", CPU)
def emulated_precision(miss, device):
    made = steps_of(lambda j, _: j.compute("aten::linear", 9000), device)
    return made.noting(emulated_type="" if miss else "float16", code=mentions("autocast"))


@example("denormals", "main", "set_flush_denormal", CPU)
def denormals(miss, device):
    return plain(device, calls=[{"tensors": [{"denormal": 0.01 if miss else 0.5}]}])


@example("mkldnn-off", "configure", "mkldnn.enabled", CPU)
def mkldnn_off(miss, device):
    made = steps_of(
        lambda j, _: j.compute("aten::linear" if miss else "aten::conv2d", 9000), device
    )
    return made.noting(mkldnn=False, code=mentions("mkldnn"))


@example("recomputation", "Net.forward", "checkpoint")
def recomputation(miss, device):
    """In the near miss, a custom function's backward calls one layer's operator."""

    def step(made, _):
        wrapper = [] if miss else [["checkpoint", f"{TORCH}/utils/checkpoint.py", 1]]
        made.compute("aten::linear", 3000, [*FORWARD, *wrapper, LAYER], learns=True)
        with made.within(NODE, "cpu_op"):
            for name in ("aten::linear", "aten::linear" if miss else "aten::gelu"):
                made.compute(name, 1500, [MAIN, BACKWARD])
        made.backward()

    return steps_of(step, device)


@example("retained-graph", "main", "detach()", CPU)
def retained_graph(miss, device):
    def step(made, _):
        made.passes().compute(NODE, 6000, [MAIN, BACKWARD], times=1 if miss else 4)

    return steps_of(step, device)


@example("unused-graph", "main", "inference_mode", CPU)
def unused_graph(miss, device):
    def step(made, number):
        for layer in range(3):
            made.compute(
                "aten::linear", 3000, **{"Sequence number": 0 if miss else 3 * number + layer}
            ).wait(5)

    return steps_of(step, device)


@example("unused-gradients", "configure", "requires_grad_(False)")
def unused_gradients(miss, device):
    values = {"updated_values": 10, "stray_values": 2 if miss else 90}
    return plain(device, optimizers=[OPTIMIZER], code=mentions("AdamW"), **values)


@example("slow-path", "Net.forward", "unbind")
def slow_paths(miss, device):
    def step(made, _):
        node = NODE.replace("Mm", "Unbind" if miss else "Select")
        made.compute("aten::linear", 3000, [*FORWARD, LAYER], learns=True).backward(node=node)

    return steps_of(step, device)


@example("slow-path", "main", "flash")
def unfused_attention(miss, device):
    name = f"aten::_scaled_dot_product_{'flash_attention' if miss else 'attention_math'}"
    return steps_of(lambda j, _: j.compute(name, 3000, learns=True).backward(), device)


@example("training-mode", "main", "model.eval()", CPU)
def training_mode(miss, device):
    def step(made, _):
        with made.within("aten::dropout", "cpu_op"):
            made.compute("aten::bernoulli_", 4000)
        made.passes() if miss else made.compute("aten::linear", 3000)

    return steps_of(step, device)


def spelling(device, names):
    def step(made, _):
        for line, name in enumerate(names.split()):
            frames = [*FORWARD, own("activate", 30 + line)]
            made.compute(f"aten::{name}", 400, frames, learns=True, kernel=ELEMENTWISE)
        made.compute("aten::linear", 6000, learns=True).backward()

    return steps_of(step, device)


@example("spelled-out", "activate", "F.gelu")
def built_in(miss, device):
    return spelling(device, f"mul pow mul add mul {'sigmoid' if miss else 'tanh'} add mul")


@example("elementwise-chains", "activate", "torch.compile", DEVICE)
def elementwise_chains(miss, device):
    return spelling(device, "cos mul mm sin mul" if miss else "cos mul neg sin mul")


@example("padding", "configure", "dynamic padding")
def padding(miss, device):
    batch = {"shape": [2, 192], "lengths": [150, 190] if miss else [6, 24]}
    return plain(device, calls=[{"tensors": [batch]}], code=mentions("max_length"))


@example("unused-results", "Net.forward", "project only those")
def unused_logits(miss, device):
    def step(made, _):
        made.compute("aten::linear", 3000, [*FORWARD, LAYER], learns=True)
        made.compute("aten::cross_entropy_loss", 100, [MAIN], learns=True).backward()

    layer, loss = (
        {"outputs": 8000, "shape": [4, 32, 64]},
        {"values": 8000 * 128, "ignored": 0.1 if miss else 0.85},
    )
    return steps_of(step, device).noting(widest_layer=layer, loss=loss)


@example("growing-prefix", "configure", "use_cache=True")
def growing_prefix(miss, device):
    shapes = [[1, 1 if miss else 40 + n, 64] for n in range(8)]
    made = steps_of(lambda j, _: j.compute("aten::linear", 1000, times=9), device)
    return made.noting(
        calls=[{"module": "Block", "later_shapes": shapes}], code=mentions("use_cache")
    )


def in_loop(function, first, last):
    read = [[name, "/job/train.py"] for name in ("main", function, "policy")]
    return {
        "read": read,
        "loops": [["main", "/job/train.py", 9, 11], [function, "/job/train.py", first, last]],
    }


@example("rollout", "collect", "more environments", CPU)
def rollout(miss, device):
    """Every fourth step has one. The near miss draws nothing from the results."""

    def step(made, number):
        for _ in range(20 * (number % 4 == 0)):
            made.compute(
                "aten::linear", 10, [MAIN, own("collect", 5), own("policy"), LAYER], times=200
            )
            made.run("aten::sum" if miss else "aten::multinomial", 10).wait(5)
        made.wait(300).passes()

    return steps_of(step, device, 8).noting(code=in_loop("collect", 4, 6))


@example("python-loop", "encode", "one sample at a time", CPU)
def batch_loop(miss, device):
    frames = [MAIN, own("encode"), LAYER]
    loop = {
        "module": "Net",
        "calls": 64,
        "stack": frames,
        "tensors": [{"shape": [32 if miss else 1, 8]}],
    }
    made = steps_of(lambda j, _: j.compute("aten::linear", 10, frames, times=300).passes(), device)
    return made.noting(loops=[loop])


def updating(device, length, times=1, before=lambda made: None, **options):
    def step(made, _):
        made.passes()
        before(made)
        with made.updating():
            made.compute("aten::add_", length, [MAIN, UPDATE], times=times, **options)

    return steps_of(step, device)


@example("dense-embedding", "configure", "sparse=True")
def dense_embedding(miss, device):
    made = updating(
        device,
        12_000,
        before=lambda j: j.compute("aten::embedding_dense_backward", 900, [MAIN, BACKWARD]),
    )
    table = {**OPTIMIZER, "tensors": [{"shape": [80, 80] if miss else [3000, 2]}]}
    return made.noting(optimizers=[table], code=mentions("AdamW"))


@example("optimizer", "configure", "fused=True", CPU)
def dominant_update(miss, device):
    return updating(device, 4000 if miss else 12_000).noting(
        optimizers=[OPTIMIZER], code=mentions("AdamW")
    )


@example("unfused-optimizer", "main", "fused=True", DEVICE)
def unfused_update(miss, device):
    return updating(device, 500, 10, kernel="FusedAdamMathFunctor" if miss else ELEMENTWISE)


@example("small-operators", "main", "larger batch", CPU)
def small_operators(miss, device):
    def step(made, _):
        made.compute("aten::add", 10, times=400).compute("aten::linear", 9000 if miss else 1000)

    return steps_of(step, device)
