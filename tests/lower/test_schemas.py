"""The rules' names against PyTorch's schemas, which list the ops that only a GPU has too.

An argument that a rule misspells reads as absent, so nothing else would notice.
"""

import collections
import re
from pathlib import Path

import pytest
import torch

SOURCES = {
    path.stem: path.read_text() for path in (Path(__file__).parents[2] / "src/lower").glob("*.cpp")
}
TABLE = re.compile(r"^Rules \w+_rules\(\) \{(.*)", re.DOTALL | re.MULTILINE)

# The types of the results show what these did.
SEEN_IN_RESULTS = """
    C HxW N ceil_mode chunks dtype end end_dim half_to_float indices keepdim length m other
    out_dtype out_int32 output_padding output_size sections shape size sizes split_size split_sizes
    start_dim steps stride self_num_batch_dims enable_gqa
"""
# These change no value that a rule gives. BatchNorm's running statistics are recorded as edits.
WITHOUT_EFFECT = """
    allow_tf32 benchmark check_errors compute_log_sumexp cudnn_enable cudnn_enabled deterministic
    device exponential_average_factor implicit layout memory_format momentum non_blocking path
    pin_memory return_debug_mask unroll_dim unsafe
"""
FOR_FLOAT8 = "q_descale k_descale v_descale"  # which no kernel takes


def schemas_by_name():
    schemas = collections.defaultdict(list)
    for schema in torch._C._jit_get_all_schemas():
        # The others are TorchScript's, for lists and numbers.
        if torch._C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip(".")):
            schemas[schema.name.removeprefix("aten::")].append(schema)
    return schemas


@pytest.mark.parametrize("file", [name for name, text in SOURCES.items() if TABLE.search(text)])
def test_rules_name_every_argument_that_matters(file):
    schemas = schemas_by_name()
    rows = re.findall(r'(?:^ +|return \{)\{((?:\s*"[^"]*")+)', TABLE.search(SOURCES[file])[1], re.M)
    ops = [op for row in rows for op in row.replace('"', " ").split() if "::" not in op]
    # Rules for complex tensors end in those for real ones.
    helpers = SOURCES["composites"] + (SOURCES["reductions"] if file == "complex" else "")
    named = set(re.findall(r'"(\w+)"', SOURCES[file] + helpers))
    named |= set(f"{SEEN_IN_RESULTS} {WITHOUT_EFFECT} {FOR_FLOAT8}".split())
    assert ops
    unread = {
        f"{op}({argument.name})"
        for op in ops
        for schema in schemas[op] + schemas[f"{op}_"]
        for argument in schema.arguments[1:]
        if not argument.is_out and argument.name not in named
    }
    assert not unread
