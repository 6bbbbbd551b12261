"""Families of kernels, by their names. To teach profd another library's, add a pattern here."""

from __future__ import annotations

import re
from functools import lru_cache

_VERBS = r"all_?reduce|all_?gather|reduce_?scatter|all_?to_?all"
_COLLECTIVE = re.compile(
    "|".join(
        (
            r"\b(nccl|rccl|msccl|oneccl|hccl)\w*(Kernel|Sym)|^(nccl|rccl):|^hcom_",
            r"\b(deep_ep|mscclpp|pplx|mori)::|nvshmem|rocshmem",
            r"\b(ep|int(er|ra)node\w*)::.*\b(\w*_)?(dispatch|combine|notify|barrier)",  # its forks
            r"cross_device_reduce|quick_?reduce",  # vLLM, SGLang and AITER
            r"userbuffers_|kuserbuffers",  # Transformer Engine
            rf"(?<!sm)({_VERBS})",  # torch's symmetric memory, TensorRT-LLM, FlashInfer
        )
    ),
    re.IGNORECASE,
)
COLLECTIVE_OPERATOR = re.compile(
    rf"^(?!.*(matmul|gemm|mm_))(record_param_comms$|[nrxh]ccl:|\w+::(?!sm)\w*?({_VERBS}))",
    re.IGNORECASE,
)
"""A kernel that one of these launches is a collective whatever its name, unless it is torch's."""
TORCH_KERNEL = re.compile(r"at::native|_ZN2at6native|triton_")

PRODUCT = re.compile(
    r"gemm|gemv|matmul|\bb?mm_|nvjet|Cijk_|xmma|cutlass|cudnn(?!::(bn|ops|pool))|conv|marlin"
    r"|mul_mat|fmha|flash|attention|attn",
    re.IGNORECASE,
)
"""Matrix products, convolutions and attention."""
MATRIX_VECTOR = re.compile(
    r"gemv|mat_?vec|vecquant|wvSplitK|marlin|tinygemm|gemm_4bit_inference", re.IGNORECASE
)
"""Products for a few rows at a time, which read each weight for one or two operations."""
LOW_PRECISION = re.compile(
    r"bf16|bfloat|half|fp?16|fp[48]|e[245]m[123]|int[48]|[48]_?bit|w[48]a[0-9]|_q[2-8]|quant|awq|gptq"
    r"|marlin|exl|nvjet|hgemm|h884|h1688|h16816|s16816|_[BH][BH][SH]_|_F8",
    re.IGNORECASE,
)
FP32_WITHOUT_TENSOR_CORES = re.compile(
    r"^(?!.*(tf32|tensorop|wmma))"
    r".*([^a-z]sgemm|^sgemm|_scudnn|convolve_sgemm|f32f32_f32f32_f32|gemmSN_\w+<float)"
)
TF32 = re.compile(r"tf32|tensorop_s1688|_xf32", re.IGNORECASE)
LAYOUT = re.compile(r"nchwToNhwc|nhwcToNchw|batched_transpose|transpose_N(CHW|HWC)")
FUSED_OPTIMIZER = re.compile(
    r"Fused\w*(Functor|Optimizer)|AdamFunctor|triton_|fused", re.IGNORECASE
)
FOREACH = re.compile(r"multi_tensor_apply")
COMPILED = re.compile(r"triton_(poi|red|per|tem|for)_")

LAUNCH = re.compile(r"Launch\w{0,16}Kernel|KernelLaunch|GraphLaunch")
"""The runtime's calls that launch kernels."""
COPY = re.compile(r"memcpy|memset|^dma_request$", re.IGNORECASE)
"""For devices whose copies have no category of their own. It must match the start of the name."""
HOST_COPY = re.compile(r"HtoD|DtoH|H2D|D2H|M2D|D2M|HostToDevice|DeviceToHost")
TO_HOST = re.compile(r"DtoH|D2H|D2M|DeviceToHost")
PAGEABLE = re.compile(r"Pageable")

_TEMPLATE = re.compile(r"(?<=\w)[<(].*", re.DOTALL)
_PREFIX = re.compile(r"^(void |std::enable_if<.*>::type )|\(anonymous namespace\)::")


@lru_cache(maxsize=4096)
def plain_name(kernel: str) -> str:
    """Without its return type, its template's arguments and its parameters."""
    return _TEMPLATE.sub("", _PREFIX.sub("", kernel[:2000])) or kernel


def is_collective(kernel: str) -> bool:
    """Inductor names its compute kernels after the nodes that they come from, whatever they do."""
    return not COMPILED.search(kernel) and _COLLECTIVE.search(plain_name(kernel)) is not None
