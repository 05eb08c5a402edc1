"""The Python structs must lay out their fields exactly as the C++ headers do."""

import ctypes
import subprocess
from pathlib import Path

from amgn_kernels.backends import abi
from amgn_kernels.ops.graph_aggregate import cpp as aggregate_cpp
from amgn_kernels.ops.graph_attention import adjacency
from amgn_kernels.ops.graph_attention import cpp as graph_cpp
from amgn_kernels.ops.hop import cpp as hop_cpp
from amgn_kernels.ops.hop import cuda as hop_cuda
from amgn_kernels.ops.hop import edge_list_cpp
from amgn_kernels.ops.projection import cpp as projection_cpp
from amgn_kernels.ops.relation_attention import native

HEADERS = Path(__file__).parents[2] / "csrc"
PRELUDE = """
#include <cstddef>
#include <type_traits>
#include "graph_abi.h"
// Converts to anything, so that a struct takes as many of these as it has fields, and no more.
struct Any { template <class T> operator T() const; };
template <class T, class... Fields>
constexpr auto takes(int) -> decltype(T{Fields{}...}, true) { return true; }
template <class T, class... Fields> constexpr bool takes(long) { return false; }
"""
STRUCTS = {
    value
    for module in (
        abi,
        adjacency,
        aggregate_cpp,
        edge_list_cpp,
        graph_cpp,
        hop_cpp,
        hop_cuda,
        native,
        projection_cpp,
    )
    for value in vars(module).values()
    if isinstance(value, type) and ctypes.Structure in value.__bases__
}


def assertions(struct):
    name = struct.__name__
    yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
    values = sum(getattr(kind, "_length_", 1) for _, kind in struct._fields_)
    yield f"!takes<{name}{', Any' * (values + 1)}>(0)"
    for field, kind in struct._fields_:
        declared = f"decltype({name}::{field})"
        yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
        yield f"sizeof({declared}) == {ctypes.sizeof(kind)}"
        yield f"std::is_floating_point_v<{declared}> == {int(kind in (ctypes.c_float, ctypes.c_double))}"
        yield f"std::is_pointer_v<{declared}> == {int(kind is ctypes.c_void_p or hasattr(kind, 'contents'))}"


def complaints(structs):
    source = PRELUDE + "".join(f'static_assert({a}, "{a}");\n' for s in structs for a in assertions(s))
    command = [
        "c++",
        "-std=c++17",
        "-fsyntax-only",
        "-w",
        "-I",
        HEADERS,
        "-xc++",
        "-",
    ]
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


def test_the_structs_agree_with_the_headers():
    assert len(STRUCTS) >= 10 and complaints(STRUCTS) == ""


def test_swapped_fields_and_a_field_hidden_in_padding_are_noticed():
    def struct(name, fields):
        return type(name, (ctypes.Structure,), {"_fields_": fields})

    assert "offsetof(Rows, node)" in complaints([struct("Rows", native.Rows._fields_[::-1])])
    shorter = struct("Problem", native.Problem._fields_[:-1])
    assert "!takes<Problem" in complaints([shorter])
