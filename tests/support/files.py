"""Reads and rewrites GGUF files with the gguf library."""

import functools

import gguf
import numpy as np

_OF_64_BITS = [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64]


class _Reader(gguf.GGUFReader):
    """The library slices a memmap twice for each string, which is slow. A plain array of the same bytes is not."""

    def _get(self, offset, dtype, count=1, override_order=None):
        self.data = np.asarray(self.data)
        return np.frombuffer(self.data, dtype, int(count), offset)


@functools.lru_cache(4)
def _parsed(path, version):
    return _Reader(path)


def _reader(path):
    return _parsed(path, (path.stat().st_ino, path.stat().st_mtime_ns))


def metadata_of(path):
    return {name: field.contents() for name, field in _reader(path).fields.items()}


def weights_of(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in _reader(path).tensors}


def without_description(path):
    """The tensors' bytes, and all keys but those that a model's card or hub id changes."""
    keys = {key: value for key, value in metadata_of(path).items() if not key.startswith(("general.", "GGUF."))}
    return keys, {t.name: (t.tensor_type, t.data.tobytes()) for t in _reader(path).tensors}


def types_of(path):
    return {t.name: t.tensor_type.name for t in _reader(path).tensors}


def rewrite(source, target, metadata=None, tensors=None):
    """Copies a file with changes; None removes a key or a tensor. A tensor is (array, type)."""
    reader = _reader(source)
    fields = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    fields |= metadata or {}
    writer = gguf.GGUFWriter(target, fields.pop("general.architecture"))
    for name, value in fields.items():
        if name in reader.fields and reader.fields[name].types == _OF_64_BITS and value is not None:
            writer.add_key_value(name, value, *_OF_64_BITS)
        elif value is not None:
            is_count = type(value) is int and value >= 0
            writer.add_key_value(
                name, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
    for name, tensor in ({t.name: (t.data, t.tensor_type) for t in reader.tensors} | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
