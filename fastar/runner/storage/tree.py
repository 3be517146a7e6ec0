"""A result as an xarray tree, read from a file or built in memory."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

from fastar.runner.storage.layout import (
    PRIVATE_NAMES,
    XARRAY_KEYWORDS,
    GroupLayout,
    ResultContents,
    RowBlock,
    allocate_filled,
    name_swept_axes,
    write_blocks,
)
from fastar.runner.storage.reader import (
    NETCDF_ATTRIBUTE,
    ResultHandle,
    get_members,
    read_attributes,
    read_axis_names,
    read_values,
)

LAZY_BYTES = 2**24  # larger numeric datasets are read on demand


def build_tree(contents: ResultContents) -> xr.DataTree:
    """Return the tree that `read_tree` would return for a file with `contents`."""
    groups = {layout.name: _build_group(layout, blocks) for layout, blocks in contents.groups}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=contents.attributes), **groups})


def _build_group(layout: GroupLayout, blocks: Iterable[RowBlock]) -> xr.Dataset:
    arrays = {
        name: allocate_filled(layout.get_shape(name), field.dtype)
        for name, field in layout.fields.items()
    }
    write_blocks(layout, arrays, blocks)
    axes = {
        name: (name, values, layout.swept_axes.get(name))
        for name, values in layout.axes.items()
        if name not in PRIVATE_NAMES
    }
    return xr.Dataset(
        {
            name: (layout.get_axis_names(name), array)
            for name, array in arrays.items()
            if name not in PRIVATE_NAMES
        },
        axes
        | {name: tuple(coordinate) for name, coordinate in layout.auxiliary_coordinates.items()},
        layout.attributes,
    )


def read_tree(path: Path) -> xr.DataTree:
    """Return the result at `path`. If it has lazy datasets, the file stays open until `close`."""
    handle = ResultHandle(path)
    with handle.open_file() as file:
        groups = {
            name: _read_group(group, handle)
            for name, group in get_members(file, h5py.Group).items()
        }
        root = xr.Dataset(attrs=read_attributes(file))
        tree = xr.DataTree.from_dict({"/": root, **_rename_keyword_axes(groups)})
    tree.set_close(handle.close)
    return tree


def _rename_keyword_axes(groups: dict[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """Return `groups` with new names for axes of fastar ≤ 0.2.0 that match xarray keywords."""
    keys = {
        str(name): coordinate.attrs["key"]
        for group in groups.values()
        for name, coordinate in group.coords.items()
        if name in XARRAY_KEYWORDS and "key" in coordinate.attrs
    }
    taken = {*groups, *(str(name) for group in groups.values() for name in group.variables)}
    new_names = name_swept_axes(list(keys.values()), taken)

    def rename_axes(group: xr.Dataset) -> xr.Dataset:
        if not (renamed := {old: new_names[keys[old]] for old in keys if old in group.coords}):
            return group
        swept = " ".join(renamed.get(name, name) for name in group.attrs["swept"].split())
        return group.rename(renamed).assign_attrs(swept=swept)

    return {name: rename_axes(group) for name, group in groups.items()}


def _read_group(group: h5py.Group, handle: ResultHandle) -> xr.Dataset:
    variables, coordinate_names = {}, []
    for name, dataset in get_members(group, h5py.Dataset).items():
        if name in PRIVATE_NAMES:
            continue
        attributes = read_attributes(dataset)
        if is_coordinate := dataset.is_scale or "key" in attributes:
            coordinate_names.append(name)
        is_lazy = dataset.nbytes > LAZY_BYTES and dataset.dtype.kind != "O" and not is_coordinate
        variables[name] = xr.Variable(
            [name] if dataset.is_scale else read_axis_names(dataset),
            indexing.LazilyIndexedArray(_LazyDataset(handle, dataset))
            if is_lazy
            else read_values(dataset),
            attributes,
        )
    coordinates = {name: variables.pop(name) for name in coordinate_names}
    stored = xr.Dataset(variables, coordinates, read_attributes(group))
    return _decode_netcdf(stored) if NETCDF_ATTRIBUTE in group.file.attrs else stored


def _decode_netcdf(stored: xr.Dataset) -> xr.Dataset:
    """Decode a group that `to_netcdf` wrote, possibly from a selection with fewer swept axes."""
    swept = [name for name in stored.attrs.get("swept", "").split() if name in stored.dims]
    return xr.decode_cf(stored).assign_attrs(swept=" ".join(swept))


class _LazyDataset(BackendArray):
    """A dataset of which xarray reads only the selected elements."""

    def __init__(self, handle: ResultHandle, dataset: h5py.Dataset) -> None:
        self.shape, self.dtype = dataset.shape, dataset.dtype
        self._handle, self._name = handle, dataset.name
        handle.keep_open()

    def __getitem__(self, key: indexing.ExplicitIndexer) -> NDArray[Any]:
        support = indexing.IndexingSupport.OUTER_1VECTOR
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read_selection)

    def _read_selection(self, key: tuple[Any, ...]) -> NDArray[Any]:
        with self._handle.open_file() as file:
            return file.read_selection(self._name, key)
