"""Makes shards out of boxes of other shards, without the data leaving the devices.

PJRT copies only whole buffers, so small programs cut the boxes out and put them together.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax._src.interpreters import mlir
from jaxlib import _jax
from jaxlib.mlir import ir

# The dimensions from minor to major, unless it is row-major.
type Layout = Sequence[int] | None

# An array, the position of one of its shards, that shard's layout, the first index and the shape of
# a box in it, and the first index of the box's new place.
type Piece = tuple[Any, int, Layout, list[int], list[int], list[int]]


class Programs:
    """The programs of one client, each of which runs on one device."""

    def __init__(self, client: Any, adjust: Callable[[Any], None]) -> None:
        self._client, self._adjust = client, adjust
        self._load = functools.lru_cache(maxsize=4096)(self._compile)

    def cut(self, shard: Any, layout: Layout, start: Sequence[int], shape: Sequence[int]) -> Any:
        """A box of a shard, in row-major layout."""
        dtype, bits = shard.dtype, _moved_as(shard.dtype)
        whole, box = _tensor(shard.shape, bits), _tensor(shape, bits)
        ranges = ", ".join(f"{at}:{at + size}" for at, size in zip(start, shape, strict=True))
        text = f"""
            func.func @main(%in: {_tensor(shard.shape, dtype)} {_attributes(layout)})
                -> {_tensor(shape, dtype)} {{
              %whole = {_cast("%in", shard.shape, dtype, bits)}
              %box = stablehlo.slice %whole [{ranges}] : ({whole}) -> {box}
              %out = {_cast("%box", shape, bits, dtype)}
              return %out : {_tensor(shape, dtype)}
            }}"""
        return self._run(text, [shard])

    def join(self, boxes: list[tuple[Any, list[int]]], shape: Sequence[int], layout: Layout) -> Any:
        """A shard that these boxes cover, each from the given index on."""
        dtype = boxes[0][0].dtype
        bits = _moved_as(dtype)
        whole, element = _tensor(shape, bits), _tensor((), bits)
        lines = [
            "%zero = stablehlo.constant dense<0> : tensor<i32>",
            f"%filler = stablehlo.convert %zero : (tensor<i32>) -> {element}",
            f"%0 = stablehlo.broadcast_in_dim %filler, dims = [] : ({element}) -> {whole}",
        ]
        for n, (box, place) in enumerate(boxes):
            lines.append(f"%box{n} = {_cast(f'%in{n}', box.shape, dtype, bits)}")
            starts = [f"%at{n}_{axis}" for axis in range(len(place))]
            lines += [
                f"{name} = stablehlo.constant dense<{at}> : tensor<i64>"
                for name, at in zip(starts, place, strict=True)
            ]
            operands = ", ".join([f"%{n}", f"%box{n}", *starts])
            kinds = ", ".join([whole, _tensor(box.shape, bits), *["tensor<i64>"] * len(place)])
            lines.append(
                f"%{n + 1} = stablehlo.dynamic_update_slice {operands} : ({kinds}) -> {whole}"
            )
        types = (_tensor(box.shape, dtype) for box, _ in boxes)
        parameters = ", ".join(f"%in{n}: {kind}" for n, kind in enumerate(types))
        text = f"""
            func.func @main({parameters}) -> ({_tensor(shape, dtype)} {_attributes(layout)}) {{
              {" ".join(lines)}
              %out = {_cast(f"%{len(boxes)}", shape, bits, dtype)}
              return %out : {_tensor(shape, dtype)}
            }}"""
        return self._run(text, [box for box, _ in boxes])

    def _run(self, text: str, args: list[Any]) -> Any:
        outcome = self._load(text, args[0].sharding._device_assignment[0]).execute_sharded(args)
        return outcome.disassemble_into_single_device_arrays()[0][0]

    def _compile(self, text: str, device: Any) -> Any:
        options = _jax.CompileOptions()
        options.device_assignment = _jax.DeviceAssignment.create(np.array([[device.id]]))
        self._adjust(options)
        with mlir.make_ir_context():
            module = ir.Module.parse(f"module @byway_copy {{ {text} }}")
            return self._client.compile_and_load(module, _jax.DeviceList((device,)), options)


def _moved_as(dtype: Any) -> Any:
    """XLA may widen a float of 8 bits to move it, and then changes the bits of a NaN."""
    return np.dtype(np.uint8) if dtype.name.startswith("float8") else dtype


def _cast(value: str, shape: Sequence[int], old: Any, new: Any) -> str:
    """An operation that gives the same bits under the new dtype."""
    operation = "convert" if old == new else "bitcast_convert"
    return f"stablehlo.{operation} {value} : ({_tensor(shape, old)}) -> {_tensor(shape, new)}"


def _tensor(shape: Sequence[int], dtype: Any) -> str:
    return f"tensor<{''.join(f'{size}x' for size in shape)}{_element(dtype)}>"


@functools.cache
def _element(dtype: Any) -> str:
    with mlir.make_ir_context():
        return str(mlir.dtype_to_ir_type(dtype))


def _attributes(layout: Layout) -> str:
    if layout is None:
        return ""
    return f'{{mhlo.layout_mode = "{{{",".join(map(str, layout))}}}"}}'
